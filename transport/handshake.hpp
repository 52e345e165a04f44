#pragma once

#include <functional>

#include <boost/asio/io_context.hpp>

#include "transport/network.hpp"
#include "transport/socket_stream.hpp"
#include "transport/upgrade.hpp"

namespace paceline {

/// Covers the handshake, the frames and the runtime's messages. Peers must have the same one.
constexpr std::uint32_t wire_version = 12;

/// Opens a link over a fresh TCP connection. All but the version goes through TLS, which proves that both sides know
/// the secret. The connecting side proposes transports in order of speed, and the two settle on the first that both are
/// set to and that comes up. The stream bounds the time.
class Handshake {
 public:
  /// Throws Error with the reason if this host cannot use the transport.
  using MakeUpgrade = std::function<std::unique_ptr<Upgrade>(Transport)>;

  /// `info.transport` is this side's setting.
  Handshake(boost::asio::io_context& loop, SocketStream& stream, NetworkSettings settings, MakeUpgrade make_upgrade,
            LinkInfo info);

  awaitable<std::shared_ptr<Link>> connect();
  awaitable<std::shared_ptr<Link>> accept();

 private:
  awaitable<void> authenticate();
  /// Leaves the link, or returns why the transport did not come up.
  awaitable<std::optional<Error>> try_transport(Transport transport);
  awaitable<void> bring_up(Transport transport);
  [[nodiscard]] std::unique_ptr<Upgrade> make_upgrade(Transport transport);

  boost::asio::io_context& loop_;
  SocketStream& stream_;
  Negotiation negotiation_;
  NetworkSettings settings_;
  MakeUpgrade make_upgrade_;
  Transport setting_;
  LinkInfo info_;
  bool encrypts_tcp_ = true;
  bool connected_ = false;
  std::unique_ptr<Upgrade> upgrade_;
  std::shared_ptr<Link> link_;
};

}  // namespace paceline

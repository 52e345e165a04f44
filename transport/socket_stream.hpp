#pragma once

#include <boost/asio/ip/tcp.hpp>

#include "transport/address.hpp"
#include "transport/link.hpp"
#include "transport/loop/time_source.hpp"
#include "transport/tcp/tls_session.hpp"

namespace paceline {

/// A TCP connection during its handshake. It closes itself if that takes too long, which fails whatever waits on it.
/// Its methods throw Error.
class SocketStream {
 public:
  using Socket = boost::asio::ip::tcp::socket;

  SocketStream(Socket socket, TimeSource& time);

  awaitable<void> connect(Address address);
  /// Readies the connected socket for a link, and describes it.
  [[nodiscard]] LinkInfo prepare(Transport setting);
  void abandon(std::string why);

  /// From then on, reads and writes go through TLS.
  awaitable<void> secure(const Secret& secret, bool is_connector);
  awaitable<void> read(std::span<std::byte> bytes);
  awaitable<void> write(std::span<const std::byte> bytes);

  [[nodiscard]] int descriptor() { return socket_.native_handle(); }
  /// Gives the socket up to a link, which keeps TLS if `info` says so.
  [[nodiscard]] std::shared_ptr<Link> make_link(boost::asio::io_context& loop, LinkInfo info);

 private:
  void throw_on(const boost::system::error_code& error) const;
  awaitable<void> wait(Socket::wait_type event);

  Socket socket_;
  std::unique_ptr<TlsSession> tls_;
  std::string abandoned_;  // Why, if it was.
  std::unique_ptr<Alarm> deadline_;
};

}  // namespace paceline

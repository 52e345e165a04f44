#pragma once

#include <boost/asio/ip/tcp.hpp>

#include "transport/address.hpp"
#include "transport/handshake.hpp"
#include "transport/loop/time_source.hpp"

namespace paceline {

/// A TCP connection during its handshake. It closes itself if that takes too long, which fails whatever waits on it.
class SocketStream final : public Handshake::Stream {
 public:
  using Socket = boost::asio::ip::tcp::socket;

  SocketStream(Socket socket, TimeSource& time);

  awaitable<void> connect(Address address);
  /// Readies the connected socket for a link, and describes it.
  [[nodiscard]] LinkInfo prepare(Transport setting);
  void abandon(std::string why);

  awaitable<void> read(std::span<std::byte> bytes) override;
  awaitable<void> write(std::span<const std::byte> bytes) override;
  [[nodiscard]] int descriptor() override { return socket_.native_handle(); }
  [[nodiscard]] File release() override;

 private:
  void throw_on(const boost::system::error_code& error) const;

  Socket socket_;
  std::string abandoned_;  // Why, if it was.
  std::unique_ptr<Alarm> deadline_;
};

}  // namespace paceline

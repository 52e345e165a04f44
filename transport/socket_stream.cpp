#include "transport/socket_stream.hpp"

#include <boost/asio/read.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/asio/write.hpp>

#include "base/close_on_fork.hpp"
#include "transport/network.hpp"
#include "transport/tcp/congestion.hpp"
#include "transport/tcp/tcp_link.hpp"

namespace paceline {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

// An attempt at RDMA may take 9 s of it.
constexpr std::chrono::seconds handshake_patience{10};

auto into(error_code& error) { return asio::redirect_error(asio::use_awaitable, error); }

// A listener on every address sees an IPv4 peer in IPv6 form.
std::string text_of(const asio::ip::address& address) {
  if (address.is_v4() || !address.to_v6().is_v4_mapped()) return address.to_string();
  return asio::ip::make_address_v4(asio::ip::v4_mapped, address.to_v6()).to_string();
}

}  // namespace

SocketStream::SocketStream(Socket socket, TimeSource& time)
    : socket_(std::move(socket)), deadline_(time.set_alarm(handshake_patience, [this] {
        abandon(fmt::format("it did not answer within {} s", handshake_patience.count()));
      })) {}

void SocketStream::abandon(std::string why) {
  abandoned_ = std::move(why);
  error_code closed_already;
  (void)socket_.close(closed_already);
}

void SocketStream::throw_on(const error_code& error) const {
  if (!abandoned_.empty()) throw Error(abandoned_);
  if (error == asio::error::eof) throw running_error("it hung up during the handshake");
  if (error == asio::error::connection_refused) throw Refused(error.message());
  if (error) throw running_error("{}", error.message());
}

awaitable<void> SocketStream::connect(Address address) {
  error_code error;
  std::vector<tcp::endpoint> candidates{{asio::ip::make_address(address.host, error), address.port}};
  if (error) {
    tcp::resolver resolver(socket_.get_executor());
    const auto found = co_await resolver.async_resolve(address.host, std::to_string(address.port), into(error));
    throw_on(error);
    candidates.assign(found.begin(), found.end());
  }
  for (const auto& candidate : candidates) {
    (void)socket_.close(error);
    close_on_fork([&] { return socket_.open(candidate.protocol(), error) ? -1 : socket_.native_handle(); });
    if (!error) postpone_pacing(descriptor());
    if (!error) co_await socket_.async_connect(candidate, into(error));
    if (!error || !abandoned_.empty()) break;
  }
  throw_on(error);
}

LinkInfo SocketStream::prepare(Transport setting) {
  ::fcntl(descriptor(), F_SETFD, FD_CLOEXEC);
  error_code error;
  (void)socket_.set_option(tcp::no_delay(true), error);
  const auto local = socket_.local_endpoint(error);
  const auto remote = socket_.remote_endpoint(error);
  throw_on(error);
  // TCP joins a socket to itself when it dials a free local port that is also the port it was given.
  if (local == remote) throw running_error("nobody listens there");
  choose_congestion_control(descriptor(), local.address() == remote.address() || remote.address().is_loopback());
  return {.transport = setting,
          .local_host = text_of(local.address()),
          .remote_host = text_of(remote.address()),
          .local_port = local.port(),
          .remote_port = remote.port()};
}

awaitable<void> SocketStream::wait(Socket::wait_type event) {
  error_code error;
  co_await socket_.async_wait(event, into(error));
  throw_on(error);
}

// Once the socket is abandoned its number may be another's, so each call on TLS comes straight after a check.
awaitable<void> SocketStream::secure(const Secret& secret, bool is_connector) {
  throw_on({});
  tls_ = std::make_unique<TlsSession>(descriptor(), secret, is_connector);
  while (!tls_->shake_hands()) co_await wait(Socket::wait_read);
}

awaitable<void> SocketStream::read(std::span<std::byte> bytes) {
  error_code error;
  if (!tls_) co_await asio::async_read(socket_, asio::buffer(bytes.data(), bytes.size()), into(error));
  throw_on(error);
  while (tls_ && !bytes.empty()) {
    const iovec part{bytes.data(), bytes.size()};
    const auto count = tls_->receive({&part, 1});
    if (count == 0U) throw_on(asio::error::eof);
    if (!count) co_await wait(Socket::wait_read);
    bytes = bytes.subspan(count.value_or(0));
  }
}

awaitable<void> SocketStream::write(std::span<const std::byte> bytes) {
  error_code error;
  if (!tls_) co_await asio::async_write(socket_, asio::buffer(bytes.data(), bytes.size()), into(error));
  throw_on(error);
  // The sides take turns, so a socket that has no room for one message is broken.
  const iovec part{const_cast<std::byte*>(bytes.data()), bytes.size()};
  if (tls_ && tls_->send({&part, 1}) < bytes.size()) throw_on(asio::error::eof);
}

std::shared_ptr<Link> SocketStream::make_link(asio::io_context& loop, LinkInfo info) {
  error_code error;
  File file(socket_.release(error));
  throw_on(error);
  if (!info.is_encrypted) tls_.reset();
  return make_tcp_link(loop, std::move(file), std::move(info), std::move(tls_));
}

}  // namespace paceline

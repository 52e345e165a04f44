#include "transport/acceptor.hpp"

#include <list>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/ip/v6_only.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_awaitable.hpp>

#include "base/close_on_fork.hpp"
#include "transport/tcp/congestion.hpp"

namespace paceline {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

// After an accept fails, as it does when descriptors run out.
constexpr std::chrono::milliseconds accept_pause{100};
// A quarter of the usual limit on open files. Beyond it the oldest is dropped, and a real peer among them tries again.
constexpr std::size_t max_handshakes = 256;

struct Acceptor {
  asio::io_context& loop;
  tcp::acceptor socket;
  OnStream on_stream;
  std::unique_ptr<TimeSource> time = real_time(loop);
  bool is_listening = true;
  std::list<std::weak_ptr<SocketStream>> handshakes;
};

void rethrow(const std::exception_ptr& failure) {
  if (failure) std::rethrow_exception(failure);
}

awaitable<void> serve_stream(std::shared_ptr<Acceptor> acceptor, std::shared_ptr<SocketStream> stream) {
  co_await acceptor->on_stream(*stream, acceptor->is_listening);
}

awaitable<void> accept_all(std::shared_ptr<Acceptor> acceptor) {
  auto& loop = acceptor->loop;
  while (acceptor->is_listening) {
    error_code error;
    co_await acceptor->socket.async_wait(tcp::acceptor::wait_read, asio::redirect_error(asio::use_awaitable, error));
    if (!acceptor->is_listening) break;
    tcp::socket socket(loop);
    close_on_fork([&] { return acceptor->socket.accept(socket, error) ? -1 : socket.native_handle(); });
    if (error == asio::error::would_block) continue;
    if (error) {
      asio::steady_timer pause(loop, accept_pause);
      co_await pause.async_wait(asio::use_awaitable);
      continue;
    }
    auto stream = std::make_shared<SocketStream>(std::move(socket), *acceptor->time);
    acceptor->handshakes.remove_if([](const auto& handshake) { return handshake.expired(); });
    if (acceptor->handshakes.size() == max_handshakes) {
      acceptor->handshakes.front().lock()->abandon("too many connections were waiting");
      acceptor->handshakes.pop_front();
    }
    acceptor->handshakes.emplace_back(stream);
    asio::co_spawn(loop, serve_stream(acceptor, std::move(stream)), rethrow);
  }
}

tcp::acceptor open_acceptor(asio::io_context& loop, const Address& address) {
  try {
    const auto found = tcp::resolver(loop).resolve(address.host, std::to_string(address.port));
    const auto endpoint = found.begin()->endpoint();
    tcp::acceptor acceptor(loop);
    close_on_fork([&] {
      acceptor.open(endpoint.protocol());
      return acceptor.native_handle();
    });
    acceptor.non_blocking(true);
    acceptor.set_option(tcp::acceptor::reuse_address(true));
    if (address.host == "::") acceptor.set_option(asio::ip::v6_only(false));
    postpone_pacing(acceptor.native_handle());
    acceptor.bind(endpoint);
    acceptor.listen();
    ::fcntl(acceptor.native_handle(), F_SETFD, FD_CLOEXEC);
    return acceptor;
  } catch (const boost::system::system_error& error) {
    std::string cause = error.code().message();
    if (error.code() == asio::error::address_in_use) cause = "the port is busy; choose another, or leave the port out";
    if (error.code() == boost::system::errc::address_not_available)
      cause = "no interface of this host has that address";
    if (error.code() == asio::error::host_not_found || error.code() == asio::error::host_not_found_try_again)
      cause = "no host has that name";
    const auto line = fmt::format("cannot listen on {}: {}", address.port == 0 ? address.host : address.text(), cause);
    if (error.code() == asio::error::address_in_use) throw PortBusy(line, Error::Kind::input);
    throw Error(line, Error::Kind::input);
  }
}

class HostListener final : public Listener {
 public:
  explicit HostListener(std::shared_ptr<Acceptor> acceptor) : acceptor_(std::move(acceptor)) {
    asio::co_spawn(acceptor_->loop, accept_all(acceptor_), rethrow);
  }
  HostListener(const HostListener&) = delete;
  HostListener& operator=(const HostListener&) = delete;

  ~HostListener() override {
    error_code closed_already;
    (void)acceptor_->socket.close(closed_already);
    acceptor_->is_listening = false;
    for (const auto& handshake : acceptor_->handshakes) {
      if (const auto stream = handshake.lock()) stream->abandon("the job has ended");
    }
  }

  [[nodiscard]] Address address() const override {
    const auto endpoint = acceptor_->socket.local_endpoint();
    return {endpoint.address().to_string(), endpoint.port()};
  }

 private:
  std::shared_ptr<Acceptor> acceptor_;
};

}  // namespace

std::unique_ptr<Listener> listen_for_streams(asio::io_context& loop, const Address& address, OnStream on_stream) {
  Acceptor acceptor{loop, open_acceptor(loop, address), std::move(on_stream)};
  return std::make_unique<HostListener>(std::make_shared<Acceptor>(std::move(acceptor)));
}

}  // namespace paceline

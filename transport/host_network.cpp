#include <list>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_awaitable.hpp>

#include "transport/network.hpp"
#include "transport/shm/shm_upgrade.hpp"
#include "transport/socket_stream.hpp"
#include "transport/verbs/verbs_upgrade.hpp"

namespace paceline {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

// After an accept fails, as it does when descriptors run out.
constexpr std::chrono::milliseconds accept_pause{100};

Error no_shared_memory() { return input_error("this build has no shared memory; configure it with -DPACELINE_SHM=ON"); }

// What a network and its listeners share.
struct Host {
  std::unique_ptr<Upgrade> make_upgrade(Transport transport) {
    if (transport == Transport::rdma) {
      if (!verbs) verbs = load_verbs();
      return make_verbs_upgrade(loop, verbs);
    }
#if PACELINE_SHM
    return make_shm_upgrade(loop);
#else
    throw no_shared_memory();
#endif
  }

  Handshake handshake(SocketStream& stream, Transport setting) {
    return {loop, stream, [this](Transport transport) { return make_upgrade(transport); }, stream.prepare(setting)};
  }

  asio::io_context& loop;
  LogSink log;
  std::unique_ptr<TimeSource> time;
  std::shared_ptr<verbs::Provider> verbs;
};

struct Door {
  std::shared_ptr<Host> host;
  tcp::acceptor acceptor;
  Transport transport;
  Network::OnLink on_link;
  std::list<std::weak_ptr<SocketStream>> handshakes;
};

void rethrow(const std::exception_ptr& failure) {
  if (failure) std::rethrow_exception(failure);
}

awaitable<void> greet(std::shared_ptr<Door> door, std::shared_ptr<SocketStream> stream) {
  std::shared_ptr<Link> link;
  try {
    auto handshake = door->host->handshake(*stream, door->transport);
    link = co_await handshake.accept();
  } catch (const Error& error) {
    if (door->acceptor.is_open() && door->host->log) {
      door->host->log(Severity::warning, fmt::format("turned a connection away: {}", error.what()));
    }
  }
  if (link && door->acceptor.is_open()) door->on_link(std::move(link));
}

awaitable<void> accept_all(std::shared_ptr<Door> door) {
  auto& loop = door->host->loop;
  while (door->acceptor.is_open()) {
    error_code error;
    auto socket = co_await door->acceptor.async_accept(asio::redirect_error(asio::use_awaitable, error));
    if (!door->acceptor.is_open()) break;
    if (error) {
      asio::steady_timer pause(loop, accept_pause);
      co_await pause.async_wait(asio::use_awaitable);
      continue;
    }
    auto stream = std::make_shared<SocketStream>(std::move(socket), *door->host->time);
    door->handshakes.remove_if([](const auto& handshake) { return handshake.expired(); });
    door->handshakes.emplace_back(stream);
    asio::co_spawn(loop, greet(door, std::move(stream)), rethrow);
  }
}

tcp::acceptor open_acceptor(asio::io_context& loop, const Address& address) {
  try {
    const auto found = tcp::resolver(loop).resolve(address.host, std::to_string(address.port));
    tcp::acceptor acceptor(loop, found.begin()->endpoint(), /*reuse_addr=*/true);
    ::fcntl(acceptor.native_handle(), F_SETFD, FD_CLOEXEC);
    return acceptor;
  } catch (const boost::system::system_error& error) {
    std::string cause = error.code().message();
    if (error.code() == asio::error::address_in_use) cause = "the port is busy; choose another, or leave the port out";
    if (error.code() == boost::system::errc::address_not_available)
      cause = "no interface of this host has that address";
    throw input_error("cannot listen on {}: {}", address.port == 0 ? address.host : address.text(), cause);
  }
}

class HostListener final : public Listener {
 public:
  explicit HostListener(std::shared_ptr<Door> door) : door_(std::move(door)) {
    asio::co_spawn(door_->host->loop, accept_all(door_), rethrow);
  }
  HostListener(const HostListener&) = delete;
  HostListener& operator=(const HostListener&) = delete;

  ~HostListener() override {
    error_code closed_already;
    (void)door_->acceptor.close(closed_already);
    for (const auto& handshake : door_->handshakes) {
      if (const auto stream = handshake.lock()) stream->abandon();
    }
  }

  [[nodiscard]] Address address() const override {
    const auto endpoint = door_->acceptor.local_endpoint();
    return {endpoint.address().to_string(), endpoint.port()};
  }

 private:
  std::shared_ptr<Door> door_;
};

class HostNetwork final : public Network {
 public:
  HostNetwork(asio::io_context& loop, LogSink log) : host_(new Host{loop, std::move(log), real_time(loop)}) {}

  std::unique_ptr<Listener> listen(const Address& address, Transport transport, OnLink on_link) override {
    Door door{host_, open_acceptor(host_->loop, address), transport, std::move(on_link)};
    return std::make_unique<HostListener>(std::make_shared<Door>(std::move(door)));
  }

  awaitable<std::shared_ptr<Link>> connect(Address address, Transport transport) override {
    const auto host = host_;
    SocketStream stream(tcp::socket(host->loop), *host->time);
    co_await stream.connect(address);
    auto handshake = host->handshake(stream, transport);
    co_return co_await handshake.connect();
  }

 private:
  std::shared_ptr<Host> host_;
};

}  // namespace

std::unique_ptr<Network> host_network(asio::io_context& loop, LogSink log) {
  return std::make_unique<HostNetwork>(loop, std::move(log));
}

std::string require_transport(Transport transport) {
  if (transport == Transport::shm && PACELINE_SHM == 0) throw no_shared_memory();
  if (transport != Transport::rdma) return transport == Transport::shm ? "within this host" : "between any hosts";
  std::string devices;
  for (const auto& [address, device] : load_verbs()->interfaces()) {
    devices += fmt::format("{} {} at {}", devices.empty() ? "through" : ",", device, address);
  }
  return devices;
}

}  // namespace paceline

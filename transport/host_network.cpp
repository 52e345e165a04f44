#include <list>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/ip/v6_only.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_awaitable.hpp>

#include "base/close_on_fork.hpp"
#include "transport/handshake.hpp"
#include "transport/shm/shm_upgrade.hpp"
#include "transport/socket_stream.hpp"
#include "transport/tcp/congestion.hpp"
#include "transport/verbs/settings.hpp"
#include "transport/verbs/verbs_upgrade.hpp"

namespace paceline {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

// After an accept fails, as it does when descriptors run out.
constexpr std::chrono::milliseconds accept_pause{100};
// A quarter of the usual limit on open files. Beyond it the oldest is dropped, and a real peer among them tries again.
constexpr std::size_t max_handshakes = 256;
// After so many warnings, one in each such time stands for the rest.
constexpr std::size_t free_warnings = 5;
constexpr std::chrono::seconds warning_interval{10};

Error no_shared_memory() { return input_error("this build has no shared memory; configure it with -DPACELINE_SHM=ON"); }

// What a network and its listeners share.
struct Host {
  std::unique_ptr<Upgrade> make_upgrade(Transport transport) {
    if (transport == Transport::rdma) {
      if (!cards) open_cards();
      return make_verbs_upgrade(loop, *cards);
    }
#if PACELINE_SHM
    require_shareable_memory();
    return make_shm_upgrade(loop);
#else
    throw no_shared_memory();
#endif
  }

  void open_cards() {
    cards = std::make_unique<verbs::Cards>(verbs::load_provider(settings.rdma), settings.rdma, settings.rank);
    if (log && cards->provider().fork_safety() == verbs::ForkSafety::none)
      log(Severity::warning, verbs::unsafe_fork_warning);
  }

  Handshake handshake(SocketStream& stream, LinkInfo info) {
    return {loop, stream, settings, [this](Transport transport) { return make_upgrade(transport); }, std::move(info)};
  }

  void warn_of_refusal(std::string_view peer, std::string_view why) {
    if (!log || (++refusals > free_warnings && time->now() - warned_at < warning_interval)) return;
    warned_at = time->now();
    log(Severity::warning, fmt::format("turned a connection from {} away: {}{}", peer, why,
                                       refusals > free_warnings ? fmt::format(" ({} so far)", refusals) : ""));
  }

  asio::io_context& loop;
  NetworkSettings settings;
  LogSink log;
  std::unique_ptr<TimeSource> time;
  std::unique_ptr<verbs::Cards> cards;
  std::size_t refusals = 0;
  Instant warned_at;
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
  LinkInfo info{.remote_host = "somewhere"};
  try {
    info = stream->prepare(door->transport);
    auto handshake = door->host->handshake(*stream, info);
    link = co_await handshake.accept();
  } catch (const Error& error) {
    if (door->acceptor.is_open()) door->host->warn_of_refusal(info.remote_host, error.what());
  }
  if (link && door->acceptor.is_open()) door->on_link(std::move(link));
}

awaitable<void> accept_all(std::shared_ptr<Door> door) {
  auto& loop = door->host->loop;
  while (door->acceptor.is_open()) {
    error_code error;
    co_await door->acceptor.async_wait(tcp::acceptor::wait_read, asio::redirect_error(asio::use_awaitable, error));
    if (!door->acceptor.is_open()) break;
    tcp::socket socket(loop);
    close_on_fork([&] { return door->acceptor.accept(socket, error) ? -1 : socket.native_handle(); });
    if (error == asio::error::would_block) continue;
    if (error) {
      asio::steady_timer pause(loop, accept_pause);
      co_await pause.async_wait(asio::use_awaitable);
      continue;
    }
    auto stream = std::make_shared<SocketStream>(std::move(socket), *door->host->time);
    door->handshakes.remove_if([](const auto& handshake) { return handshake.expired(); });
    if (door->handshakes.size() == max_handshakes) {
      door->handshakes.front().lock()->abandon("too many connections were waiting");
      door->handshakes.pop_front();
    }
    door->handshakes.emplace_back(stream);
    asio::co_spawn(loop, greet(door, std::move(stream)), rethrow);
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
  explicit HostListener(std::shared_ptr<Door> door) : door_(std::move(door)) {
    asio::co_spawn(door_->host->loop, accept_all(door_), rethrow);
  }
  HostListener(const HostListener&) = delete;
  HostListener& operator=(const HostListener&) = delete;

  ~HostListener() override {
    error_code closed_already;
    (void)door_->acceptor.close(closed_already);
    for (const auto& handshake : door_->handshakes) {
      if (const auto stream = handshake.lock()) stream->abandon("the job has ended");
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
  HostNetwork(asio::io_context& loop, NetworkSettings settings, LogSink log)
      : host_(new Host{loop, std::move(settings), std::move(log), real_time(loop)}) {}

  std::unique_ptr<Listener> listen(const Address& address, Transport transport, OnLink on_link) override {
    Door door{host_, open_acceptor(host_->loop, address), transport, std::move(on_link)};
    return std::make_unique<HostListener>(std::make_shared<Door>(std::move(door)));
  }

  awaitable<std::shared_ptr<Link>> connect(Address address, Transport transport) override {
    const auto host = host_;
    SocketStream stream(tcp::socket(host->loop), *host->time);
    co_await stream.connect(address);
    auto handshake = host->handshake(stream, stream.prepare(transport));
    co_return co_await handshake.connect();
  }

 private:
  std::shared_ptr<Host> host_;
};

}  // namespace

std::unique_ptr<Network> host_network(asio::io_context& loop, NetworkSettings settings, LogSink log) {
  settings.rdma = verbs::completed(std::move(settings.rdma));
  return std::make_unique<HostNetwork>(loop, std::move(settings), std::move(log));
}

std::string require_transport(Transport transport, const RdmaSettings& rdma) {
  if (transport == Transport::shm && PACELINE_SHM == 0) throw no_shared_memory();
  if (transport == Transport::shm) require_shareable_memory();
  if (transport != Transport::rdma) return transport == Transport::shm ? "within this host" : "between any hosts";
  const auto settings = verbs::completed(rdma);
  verbs::Cards cards(verbs::load_provider(settings), settings, 0);
  std::string ports;
  for (const auto& endpoint : cards.endpoints()) ports += (ports.empty() ? "through " : ", ") + endpoint.name();
  return ports;
}

}  // namespace paceline

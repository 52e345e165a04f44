#include "transport/acceptor.hpp"
#include "transport/handshake.hpp"
#include "transport/shm/shm_upgrade.hpp"
#include "transport/socket_stream.hpp"
#include "transport/verbs/settings.hpp"
#include "transport/verbs/verbs_upgrade.hpp"

namespace paceline {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;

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

awaitable<void> greet(std::shared_ptr<Host> host, Transport transport, Network::OnLink on_link, SocketStream& stream,
                      const bool& is_listening) {
  std::shared_ptr<Link> link;
  LinkInfo info{.remote_host = "somewhere"};
  try {
    info = stream.prepare(transport);
    auto handshake = host->handshake(stream, info);
    link = co_await handshake.accept();
  } catch (const Error& error) {
    if (is_listening) host->warn_of_refusal(info.remote_host, error.what());
  }
  if (link && is_listening) on_link(std::move(link));
}

class HostNetwork final : public Network {
 public:
  HostNetwork(asio::io_context& loop, NetworkSettings settings, LogSink log)
      : host_(new Host{loop, std::move(settings), std::move(log), real_time(loop)}) {}

  std::unique_ptr<Listener> listen(const Address& address, Transport transport, OnLink on_link) override {
    return listen_for_streams(host_->loop, address, std::bind_front(greet, host_, transport, std::move(on_link)));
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

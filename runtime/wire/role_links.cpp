// How a role listens, dials, and lets a peer in.
#include <unistd.h>

#include <map>

#include <fmt/ranges.h>

#include "runtime/wire/role.hpp"
#include "transport/interfaces.hpp"

namespace paceline {

std::string Role::listen(const Address& address, Transport transport) { return listen(address, transport, *this); }

std::string Role::listen(const Address& address, Peer::Handler& handler) {
  return listen(address, Transport::tcp, handler);
}

std::string Role::listen(const Address& address, Transport transport, Peer::Handler& handler) {
  const auto on_link = [this, &handler](std::shared_ptr<Link> link) {
    if (!ending_) peers_.emplace_back(loop(), std::move(link), handler);
  };
  Address place = address;
  const auto first = address.port == 0 ? advertising_.first_port() : 0;
  // The very first is left for the job's own links, so that one forwarded port is enough to train.
  if (first != 0) place.port = static_cast<std::uint16_t>(&handler == this ? first : first + 1);
  for (;; ++place.port) {
    try {
      listeners_.push_back(environment_.network->listen(place, transport, on_link));
      return listeners_.back()->address().text();
    } catch (const PortBusy&) {
      if (first == 0 || place.port + 1 == first + Advertising::most_ports) throw;
    }
  }
}

awaitable<Peer*> Role::dial(std::string address, Peer::Handler& handler) {
  auto link = co_await environment_.network->connect(Address::parse(address), Transport::tcp);
  if (!ending_) co_return &peers_.emplace_back(loop(), std::move(link), handler);
  co_await link->close();
  co_return nullptr;
}

awaitable<bool> Role::is_refused(std::string address) {
  for (const auto start = uptime_; !ending_ && uptime_ - start < options_.timeouts.silence / 4;) {
    try {
      const auto link = co_await environment_.network->connect(Address::parse(address), Transport::tcp);
      co_await link->close();
    } catch (const Refused&) {
      co_return true;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): that shows nothing.
    }
    co_await until([this, tried_at = uptime_] { return ending_ || uptime_ > tried_at; });
  }
  co_return false;
}

awaitable<Peer*> Role::reach(Identity whom, std::string address, Transport transport, Duration patience,
                             std::function<bool()> is_moot) {
  const Address parsed = Address::parse(address);
  if (parsed.port == 0) throw input_error("the address of {} is '{}', which has no port", whom.name(), address);
  const auto start = uptime_;
  std::shared_ptr<Link> link;
  while (!link) {
    if (is_moot && (ending_ || is_moot())) co_return nullptr;
    try {
      link = co_await environment_.network->connect(parsed, transport);
    } catch (const Error& error) {
      if (is_moot && is_moot()) co_return nullptr;
      if (error.kind() == Error::Kind::input || uptime_ - start >= patience) {
        std::string remedy = error.kind() == Error::Kind::input ? "" : "; see that it runs there, behind no firewall";
        if (!remedy.empty() && whom.kind != RoleKind::coordinator && whom.kind != RoleKind::pod)
          remedy += ", or give it PACELINE_ADVERTISE if another address leads to it";
        throw Error(fmt::format("{} cannot reach {} ({}): {}{}", name(), whom.name(), address, error.what(), remedy),
                    error.kind());
      }
    }
    co_await until([this, &link, tried_at = uptime_] { return link || ended_ || uptime_ > tried_at; });
  }
  if (is_moot && (ending_ || is_moot())) {
    co_await link->close();
    co_return nullptr;
  }
  Peer& peer = peers_.emplace_back(loop(), std::move(link), static_cast<Peer::Handler&>(*this));
  peer.identify(whom, address);
  co_return &peer;
}

Hello Role::hello() const {
  return {.kind = identity_.kind,
          .rank = identity_.rank,
          .job = options_.job,
          .threads = identity_.threads,
          .host = host_name(),
          .pid = ::getpid(),
          .process = environment_.process};
}

bool Role::admit(Peer& peer, const Hello& hello, std::vector<Peer*>& slots) {
  const auto threads = hello.kind == RoleKind::shard ? options_.shard_threads : 1;
  const Identity identity{hello.kind, hello.rank, std::max(hello.threads, 1U)};
  std::string refusal;
  if (hello.job != options_.job) {
    refusal = "it belongs to another job";
  } else if (hello.threads != threads) {
    refusal = fmt::format("the job's shards have {} threads each", threads);
  } else if (hello.rank >= slots.size()) {
    refusal = fmt::format("the job has {} {}s, ranked from 0", slots.size() / threads, to_string(hello.kind));
  } else if (slots[hello.rank] != nullptr) {
    refusal = "another process has that rank";
  } else {
    slots[hello.rank] = &peer;
    peer.identify(identity, hello.address.empty() ? peer.link().info().remote_host : hello.address);
    return true;
  }
  turn_away(peer, identity, refusal);
  return false;
}

void Role::turn_away(Peer& peer, Identity claimed, std::string_view why) {
  const auto line = fmt::format("{} turned {} away: {}", name(), claimed.name(), why);
  log(Severity::warning, line);
  peer.send(Abort::of(Error(line, Error::Kind::input)));
  peer.dismiss();
}

void Role::log_transports(const std::vector<const Peer*>& peers) const {
  std::map<std::string, std::vector<std::string>> routes;
  for (const Peer* peer : peers) {
    const LinkInfo& info = peer->link().info();
    auto& names = routes[fmt::format("{}: {}", to_string(info.transport), info.reason)];
    auto peer_name = peer->identity().value_or(Identity{}).name();
    if (names.empty() || names.back() != peer_name) names.push_back(std::move(peer_name));
  }
  for (const auto& [route, names] : routes) {
    log(Severity::info, fmt::format("{} reaches {} over {}", name(), fmt::join(names, ", "), route));
  }
}

}  // namespace paceline

#include "runtime/control/coordinator_link.hpp"

#include "runtime/control/coordinator.hpp"
#include "runtime/control/status_client.hpp"
#include "transport/interfaces.hpp"

namespace paceline {

namespace {

constexpr int most_fruitless_elections = 8;

}  // namespace

CoordinatorLink::CoordinatorLink(Role& role, RoleKind kind, std::function<void()> on_rejoin)
    : role_(role),
      on_rejoin_(std::move(on_rejoin)),
      election_(role, kind,
                {[this](const std::string& address) { return dialable(address); },
                 [this](const Election::Leader& leader) { follow(leader); },
                 [this](Succession succession) { role_.spawn(lead(std::move(succession))); }}),
      address_(role.options().coordinator),
      has_led_(role.loop()) {}

awaitable<Hello> CoordinatorLink::connect() {
  const Identity identity{RoleKind::coordinator};
  peer_ = co_await role_.reach(identity, address_, Transport::tcp, role_.options().timeouts.join);
  const LinkInfo link = peer_->link().info();
  if (link.is_forwarded) election_.distrust_refusals();
  route_ = link.local_host;
  wildcard_host_ = link.remote_host;
  is_on_its_host_ = !link.is_remote && route_ == wildcard_host_;
  if (role_.options().address.empty() && is_loopback(route_)) co_await widen_route();
  election_.follow({0, address_});
  Hello hello = role_.hello();
  // Nobody could ask such a worker for its vote, or reach a shard in its process.
  if (link.is_behind_nat && hello.kind == RoleKind::worker && !role_.advertising().is_set()) {
    role_.log(Severity::info, "this worker is behind NAT or a proxy, and advertises no address, so it has no vote");
    co_return hello;
  }
  hello.ballots = advertised(election_.listen(Address{own_host()}));
  hello.can_start_shard = role_.options().start_shard != nullptr;
  co_return hello;
}

// A coordinator that listens on every address may have roles on other hosts, which must reach this one too.
awaitable<void> CoordinatorLink::widen_route() try {
  if (role_.advertising().is_set()) route_ = every_address();
  const Options visit{.coordinator = address_, .secret = role_.options().secret, .timeouts = {.join = {}}};
  const Status status = co_await ask_status(visit);
  const Address listening = Address::parse(status.processes.at(0).address);
  if (listening.is_wildcard()) route_ = listening.host;
} catch (const Error&) {  // NOLINT(bugprone-empty-catch): our own link will show what has become of it.
}

std::string CoordinatorLink::own_host() const {
  return role_.options().address.empty() ? route_ : Address::parse(role_.options().address).host;
}

std::string CoordinatorLink::listen_for_peers() {
  const auto port = role_.advertising().first_port() == 0 ? Address::parse(role_.options().address).port : 0;
  return advertised(role_.listen({own_host(), static_cast<std::uint16_t>(port)}, role_.options().transport));
}

// Nobody can dial "every address". For the first coordinator's host, each role puts in the address that it knows.
std::string CoordinatorLink::advertised(const std::string& listening) const {
  if (role_.advertising().is_set()) return role_.advertising().of(listening);
  return is_on_its_host_ ? listening : with_wildcard_as(listening, route_);
}

std::string CoordinatorLink::dialable(const std::string& address) const {
  return with_wildcard_as(address, wildcard_host_);
}

bool CoordinatorLink::take(Control& message) {
  if (auto* copy = std::get_if<StateCopy>(&message)) {
    is_confirmed_ = true;
    peer_->send(StateSeen{copy->council.index});
    election_.on_copy(std::move(*copy));
    return true;
  }
  if (auto* council = std::get_if<Council>(&message)) {
    is_confirmed_ = true;
    fruitless_elections_ = 0;
    election_.on_council(std::move(*council));
    return true;
  }
  if (const auto* welcome = std::get_if<Welcome>(&message); welcome != nullptr && !welcome->wildcard_host.empty())
    wildcard_host_ = welcome->wildcard_host;
  return false;
}

void CoordinatorLink::on_lost(const Error& error) {
  const auto missed = role_.missed_its_job();
  if (!election_.has_voters()) {
    return role_.drop_out(missed.value_or(running_error("{}; look at that process and its host", error.what())));
  }
  if (++fruitless_elections_ > most_fruitless_elections)
    return role_.drop_out(resumable_error("{}; no new coordinator keeps a quorum", error.what()));
  if (std::exchange(is_confirmed_, false)) {
    last_heard_at_ = role_.uptime() - peer_->silent_for();
    pause_.reset();
  }
  if (missed) pause_ = missed;
  std::exchange(peer_, nullptr)->dismiss();
  search(error);
}

// A coordinator that has not yet sent its state may have been about to say that the job went on without this process.
void CoordinatorLink::search(const Error& error) {
  election_.search({pause_.value_or(error), role_.uptime() - last_heard_at_, pause_.has_value()});
}

void CoordinatorLink::follow(const Election::Leader& leader) {
  address_ = dialable(leader.address);
  election_.follow(leader);
  role_.spawn(rejoin());
}

awaitable<void> CoordinatorLink::rejoin() {
  try {
    peer_ = co_await role_.reach({RoleKind::coordinator}, address_, Transport::tcp, {}, [] { return false; });
  } catch (const Error& error) {
    if (leading_ > 0) role_.drop_out(error);
    if (!role_.ending()) search(error);
  }
  if (peer_ == nullptr) co_return;
  if (peer_->link().info().is_forwarded) election_.distrust_refusals();
  Hello hello = role_.hello();
  hello.rejoins = true;
  hello.promised = election_.promised();
  peer_->send(hello);
  if (const auto& tell = role_.options().on_new_coordinator) tell(address_);
  on_rejoin_();
}

// Its failure reaches this role as it reaches any other.
awaitable<void> CoordinatorLink::lead(Succession succession) {
  Options options = role_.options();
  options.coordinator = Address{own_host()}.text();
  if (!is_on_its_host_) succession.wildcard_host = wildcard_host_;
  CoordinatorHooks hooks;
  std::weak_ptr<Role> coordinator;
  bool has_listened = false;
  hooks.on_listening = [&, term = succession.term](const std::string& address) {
    has_listened = true;
    if (const auto& tell = role_.environment().on_leading) tell(coordinator);
    follow({term, advertised(address)});
  };
  hooks.succession = std::make_shared<Succession>(std::move(succession));
  ++leading_;
  try {
    co_await run_coordinator_in_folder(role_.environment(), options, hooks, &coordinator);
  } catch (const Error& error) {
    if (!has_listened) role_.drop_out(error);
  }
  --leading_;
  has_led_.notify();
}

awaitable<void> CoordinatorLink::await_own_coordinator() {
  while (leading_ > 0) co_await has_led_.wait();
}

}  // namespace paceline

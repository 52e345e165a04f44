#include "runtime/subscriber/shard_links.hpp"

#include <fmt/ranges.h>

namespace paceline {
namespace {

// So that a subscriber which seldom reads still hears of new shards before the old ones are all gone.
constexpr std::chrono::seconds directory_interval{2};
// A job that trains has most likely declared all of its tables.
constexpr std::chrono::seconds late_table_time{3};

TableSpec without_plan(TableSpec spec) {
  spec.plan = {};
  return spec;
}

}  // namespace

awaitable<void> ShardLinks::next_tick() {
  return until([this, now = uptime()] { return uptime() > now; });
}

awaitable<void> ShardLinks::find_table() {
  co_await ask_coordinator(options().timeouts.join);
  auto deadline = uptime() + options().timeouts.join;
  while (true) {
    const bool is_answered = co_await ask_shards();
    if (is_answered && directory_.wanted) co_return take_table();
    if (directory_.has_trained) deadline = std::min<Duration>(deadline, uptime() + late_table_time);
    if (uptime() >= deadline) break;
    co_await next_tick();
    if (!is_answered && !co_await ask_coordinator({}))
      throw running_error("the job at {} has ended", options().coordinator);
  }
  if (directories_ == 0)
    throw running_error("no shard of the job at {} answered in time: {}", options().coordinator, last_failure_);
  throw input_error("the job at {} has no table '{}'; it has {}", options().coordinator, names_.front(),
                    directory_.tables);
}

awaitable<void> ShardLinks::find_table_again() {
  for (const auto start = uptime(); uptime() - start < 3 * options().timeouts.silence;) {
    co_await next_tick();
    const bool is_answered = co_await ask_shards();
    if (is_answered && directory_.wanted) co_return take_table();
    if (is_answered || co_await ask_coordinator({})) continue;
    if (co_await has_job_ended()) throw running_error("the job at {} has ended", options().coordinator);
  }
  throw running_error("no shard of the job at {} serves table '{}' any more: {}", options().coordinator, spec_.name,
                      last_failure_);
}

void ShardLinks::take_table() {
  const TableSpec table = directory_.wanted.value_or(TableSpec());
  if (const char* why = objection_to_subscribers(table))
    throw input_error("table '{}' cannot be subscribed to: {}", table.name, why);
  if (!spec_.name.empty() && encode(without_plan(spec_)) != encode(without_plan(table)))
    throw running_error("the job at {} has started again with another table '{}'", options().coordinator, table.name);
  spec_ = table;
  table_index_ =
      static_cast<std::uint32_t>(std::ranges::find(directory_.tables, table.name) - directory_.tables.begin());
}

awaitable<bool> ShardLinks::has_job_ended() {
  for (const auto& [address, shard] : std::map(shards_)) {
    if (!co_await is_refused(address)) co_return false;
  }
  co_return true;
}

// With `patience`, a coordinator that cannot be reached is an error.
awaitable<bool> ShardLinks::ask_coordinator(Duration patience) {
  Peer* coordinator = nullptr;
  try {
    coordinator = co_await reach({RoleKind::coordinator}, options().coordinator, Transport::tcp, patience);
  } catch (const Error&) {
    if (wildcard_host_.empty()) throw;
    co_return false;
  }
  wildcard_host_ = coordinator->link().info().remote_host;
  coordinator->send(hello());
  status_.reset();
  const auto link = coordinator->weak();
  co_await until([&] { return status_ || link.expired() || coordinator->ended(); });
  if (!link.expired()) coordinator->cut(running_error("it has answered"));
  const Status status = status_.value_or(Status());
  if (status.processes.empty()) co_return false;
  const auto first = fmt::format("{} {} {}", status.job, status.processes.front().host, status.processes.front().pid);
  if (!coordinator_process_.empty() && coordinator_process_ != first) co_return false;  // Of a later job.
  coordinator_process_ = first;
  job_ = status.job;
  bool has_shards = !status.absent.empty();
  for (const auto& process : status.processes) {
    if (process.kind != RoleKind::shard) continue;
    shards_[with_wildcard_as(process.address, wildcard_host_)] = {RoleKind::shard, process.rank};
    has_shards = true;
  }
  if (!has_shards && shards_.empty())
    throw input_error("the job at {} has no shards, so its tables lie on its workers, and cannot be subscribed to",
                      options().coordinator);
  co_return true;
}

awaitable<bool> ShardLinks::ask_shards() {
  std::vector<std::pair<std::string, Identity>> order(shards_.begin(), shards_.end());
  std::ranges::stable_sort(order, {}, [this](const auto& shard) { return failed_.contains(shard.first); });
  for (const auto& shard : order) {
    Peer* peer = co_await link_to(shard.second, shard.first);
    if (peer == nullptr) continue;
    const auto before = directories_;
    peer->send(DirectoryRequest{names_});
    co_await until([&] { return directories_ != before || !links_.contains(shard.first); });
    if (directories_ != before) co_return true;
  }
  co_return false;
}

// Null if it cannot be reached now.
awaitable<Peer*> ShardLinks::link_to(Identity shard, std::string address) {
  if (links_.contains(address)) co_return links_.at(address);
  Peer* peer = nullptr;
  try {
    peer = co_await reach(shard, address, options().transport, {});
  } catch (const Error& error) {
    if (failure() || error.kind() == Error::Kind::input) throw;
    last_failure_ = error.what();
    failed_.insert(address);
    co_return nullptr;
  }
  Hello greeting = hello();
  greeting.job = job_;
  peer->send(greeting);
  failed_.erase(address);
  co_return links_[address] = peer;
}

awaitable<std::vector<Peer*>> ShardLinks::primaries() {
  const auto [placement, range] = std::pair(directory_.placement, directory_.partitions);
  const auto losses_before = losses_;
  std::vector<Peer*> peers;
  for (auto partition = range.first; range.contains(partition) && placement.partitions.contains(partition);
       ++partition) {
    const Identity shard{RoleKind::shard, placement.partitions.at(partition).primary, placement.shard_threads};
    Peer* peer = co_await link_to(shard, with_wildcard_as(placement.shards.at(shard.rank), wildcard_host_));
    if (peer == nullptr) break;
    peers.push_back(peer);
  }
  if (peers.size() != range.count || losses_ != losses_before || range != directory_.partitions) peers.clear();
  co_return peers;
}

void ShardLinks::on_message(Peer& /*peer*/, Control message) {
  if (auto* reply = std::get_if<VersionReply>(&message)) return on_reply(std::move(*reply));
  if (auto* status = std::get_if<Status>(&message)) return (void)(status_ = std::move(*status));
  auto* directory = std::get_if<Directory>(&message);
  if (directory == nullptr) throw out_of_turn();
  ++directories_;
  directory_ = std::move(*directory);
  const Placement& placement = directory_.placement;
  if (!placement.shards.empty()) shards_.clear();
  for (const auto& [rank, address] : placement.shards)
    shards_[with_wildcard_as(address, wildcard_host_)] = {RoleKind::shard, rank, placement.shard_threads};
}

void ShardLinks::on_peer_lost(Peer& peer, const Error& error) {
  const auto link = std::ranges::find(links_, &peer, &decltype(links_)::value_type::second);
  if (link != links_.end()) failed_.insert(links_.extract(link).key());
  peer.dismiss();
  last_failure_ = error.what();
  ++losses_;
  notify();
}

void ShardLinks::on_tick(Duration elapsed) {
  since_directory_ += elapsed;
  if (since_directory_ < directory_interval || links_.empty()) return;
  since_directory_ = {};
  links_.begin()->second->send(DirectoryRequest{names_});
}

}  // namespace paceline

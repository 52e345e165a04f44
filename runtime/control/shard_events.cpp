// What next() does when a shard comes, goes or is lost, and when a backup is made.
#include "runtime/control/event_handler.hpp"
#include "runtime/control/placement.hpp"
#include "runtime/wire/peer.hpp"

namespace paceline {

// It has one thread, and a rank that a first thread could have.
void EventHandler::operator()(event::LateShard& late) {
  const auto rank = std::exchange(change().next_shard, job_.next_shard + job_.placement.shard_threads);
  const auto asked = job_.asked_for_spare ? job_.workers.find(job_.asked_for_spare->value) : job_.workers.end();
  late.member.is_spare = asked != job_.workers.end() && asked->second.process == late.member.process;
  if (late.member.is_spare) job_.asked_for_spare.reset();
  job_.placement.shards[rank] = late.member.address;
  const bool is_spare = (job_.shards[rank] = std::move(late.member)).is_spare;
  say(Severity::info, fmt::format(fmt::runtime(is_spare ? "{} starts beside a worker, to keep backups"
                                                        : "{} joins, and takes its share at the next cut"),
                                  shard_name(rank)));
  tell({Rank{rank}}, Welcome{Rank{rank}, job_.tables, job_.wildcard_host, job_.placement.shard_threads},
       RoleKind::shard);
  catch_up(RoleKind::shard, Rank{rank});
  place_backups(job_);
  if (!is_spare || job_.is_repartition_due) ask_to_repartition();
}

void EventHandler::operator()(const ShardLost& lost) {
  if (!job_.shards.contains(lost.shard)) return;
  const bool is_first_thread = lost.shard % job_.placement.shard_threads == 0;
  change().unconfirmed.erase(lost.shard);
  if (!remove_shard(job_, lost.shard)) {
    job_.operation =
        JobState::Ended{Abort::of(resumable_error("{}; no other process has its part of the tables", lost.cause))};
    return;
  }
  tell({Rank{lost.shard}}, lost, RoleKind::shard);
  view_.shards_lost += is_first_thread ? 1 : 0;
  if (is_first_thread) say(Severity::warning, lost.cause + "; its backup takes over, and no update is lost");
}

void EventHandler::operator()(const event::NoSpare& /*none*/) {
  const auto worker = std::exchange(change().asked_for_spare, std::nullopt);
  if (!worker || !job_.is_member(*worker)) return;
  job_.workers[worker->value].can_start_shard = false;
  say(Severity::warning, fmt::format("worker {} could not start a shard to keep backups", worker->value));
  if (job_.is_repartition_due) ask_to_repartition();
}

std::string EventHandler::shard_name(std::uint32_t rank) const {
  return Identity{RoleKind::shard, rank, job_.placement.shard_threads}.name();
}

std::vector<Rank> EventHandler::all_shards() const {
  std::vector<Rank> ranks;
  ranks.reserve(job_.shards.size());
  for (const auto& [rank, shard] : job_.shards) ranks.push_back(Rank{rank});
  return ranks;
}

bool EventHandler::from_shard(std::uint32_t rank, const Control& message) {
  if (const auto* seen = std::get_if<ViewSeen>(&message)) {
    if (seen->epoch == view_.epoch) job_.unconfirmed.erase(rank);
  } else if (const auto* usage = std::get_if<RowUsage>(&message)) {
    job_.row_usage[rank] = *usage;
  } else if (const auto* news = std::get_if<BackupNews>(&message)) {
    on_news(rank, *news);
  } else if (std::holds_alternative<Leave>(message) && job_.shards.contains(rank)) {
    change().shards[rank].is_leaving = true;
    if (!has_a_shard_that_stays(job_)) say(Severity::warning, shard_name(rank) + " stays, since it is the last");
    if (holds_a_copy(job_, rank)) ask_to_repartition();
  } else {
    return false;
  }
  return true;
}

void EventHandler::on_news(std::uint32_t primary, const BackupNews& news) {
  const auto found = job_.placement.partitions.find(news.partition);
  if (found == job_.placement.partitions.end()) return;
  Placement::Copies& copies = found->second;
  if (copies.primary != primary || !copies.backup || copies.backup_since != news.backup_since) return;
  change();
  if (news.failure.empty()) {
    const auto is_whole = [](const auto& entry) { return entry.second.is_whole; };
    const bool is_first = view_.epoch == Epoch{1} || view_.old_partitions;
    if (!std::exchange(copies.is_whole, true) && !is_first && std::ranges::all_of(job_.placement.partitions, is_whole))
      say(Severity::info, "every partition has a whole backup again");
    return;
  }
  job_.cut_off.emplace(primary, *copies.backup);
  copies = {copies.range, primary};
  place_backups(job_);
  say(Severity::warning, fmt::format("{} {}; its backup {}", shard_name(primary), news.failure,
                                     copies.backup ? "moves to " + shard_name(*copies.backup) : "is given up"));
}

void EventHandler::publish_placement() {
  for (const auto& [rank, shard] : result_.is_changed ? std::map(job_.shards) : decltype(job_.shards)()) {
    if (!shard.is_leaving || holds_a_copy(job_, rank)) continue;
    (void)remove_shard(job_, rank);
    job_.unconfirmed.erase(rank);
    tell({Rank{rank}}, Leave(), RoleKind::shard);
    result_.left.emplace_back(RoleKind::shard, rank);
    say(Severity::info, shard_name(rank) + " has handed its partitions back");
  }
  if (std::exchange(revision_, job_.placement.revision) == job_.placement.revision) return;
  tell(all_shards(), job_.placement, RoleKind::shard);
  if (job_.is_published && std::exchange(job_.has_new_primaries, false)) tell(view_.members, job_.placement);
}

// New partitions are empty, so their backups take no time, and nothing is ever stored without one.
bool EventHandler::awaits_backups() const {
  if (job_.is_published || job_.is_inherited) return false;
  return (view_.epoch == Epoch{1} || (view_.old_partitions && view_.task == Task::close)) &&
         std::ranges::any_of(job_.placement.partitions, [this](const auto& entry) {
           return view_.partitions.contains(entry.first) && entry.second.backup && !entry.second.is_whole;
         });
}

void EventHandler::ask_to_repartition() {
  if (!has_a_shard_that_stays(job_)) return;
  job_.is_repartition_due = true;
  if (view_.task == Task::resume && job_.is_published) tell(view_.members, CutRequest());
}

void EventHandler::ask_for_spare() {
  if (job_.asked_for_spare && job_.is_member(*job_.asked_for_spare)) return;
  const auto host = host_for_spare(job_);
  if (host != job_.asked_for_spare) change().asked_for_spare = host;
  if (host) tell({*host}, SpareWanted());
}

}  // namespace paceline

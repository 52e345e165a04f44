#include "runtime/control/job_state.hpp"

#include <ranges>

#include "runtime/control/event_handler.hpp"
#include "runtime/control/placement.hpp"
#include "runtime/wire/layout.hpp"
#include "transport/address.hpp"

namespace paceline {

void EventHandler::operator()(event::Start& start) {
  change().operation = JobState::Training();
  job_.settings = start.settings;
  job_.workers = std::move(start.workers);
  job_.shards = std::move(start.shards);
  job_.coordinator_process = std::move(start.process);
  job_.next_worker = static_cast<std::uint32_t>(job_.workers.size());
  job_.next_shard = static_cast<std::uint32_t>(job_.shards.size());
  view_ = {.epoch = {1}, .workers = job_.next_worker};
  for (const auto& [rank, worker] : job_.workers) view_.members.push_back(Rank{rank});
  job_.placement.shard_threads = start.shard_threads;
  for (const auto& [rank, shard] : job_.shards) job_.placement.shards[rank] = shard.address;
  add_partitions(job_);
  if (!job_.shards.empty() && job_.placement.partitions.at(0).backup) job_.settings.replicas = 2;
  publish_to_shards();
}

void EventHandler::operator()(event::Message& event) {
  result_.is_refused = event.kind == RoleKind::shard ? !from_shard(event.rank, event.message)
                                                     : !from_worker(Rank{event.rank}, event.message);
}

void EventHandler::operator()(event::LateWorker& late) {
  change().next_worker = std::max(job_.next_worker, late.rank.value + 1);
  job_.late_workers[late.rank] = {std::move(late.member)};
  invite_late_workers();
}

void EventHandler::operator()(event::Takeover& takeover) {
  change().coordinator_process = std::move(takeover.process);
  job_.wildcard_host = std::move(takeover.wildcard_host);
  job_.asked_for_spare.reset();
  view_.coordinators_lost += takeover.is_loss ? 1 : 0;
  job_.is_inherited = true;
  for (const auto& [rank, shard] : job_.shards) job_.unconfirmed.insert(rank);
}

void EventHandler::operator()(const event::Rejoin& member) { catch_up(member.kind, Rank{member.rank}); }

void EventHandler::operator()(event::Failure& failure) {
  if (!failure.saves_first) return (void)(change().operation = JobState::Ended{std::move(failure.abort)});
  if (!job_.failure_after_save) change().failure_after_save = std::move(failure.abort);
  (*this)(Stop());
}

void EventHandler::operator()(const Eviction& eviction) {
  if (job_.late_workers.erase(eviction.rank) > 0 || !job_.is_member(eviction.rank)) return;
  tell(all_shards(), eviction, RoleKind::shard);
  tell(view_.members, eviction);
  remove(eviction.rank);
  job_.evicted.push_back(eviction.rank);
  ++view_.lost;
  break_ring();
}

void EventHandler::operator()(const Stop& stop) {
  (job_.has_started() ? change() : job_).is_stopping = true;
  tell(view_.members, stop);
}

// Workers mostly leave together, and one message for each to each would be too many.
void EventHandler::operator()(const event::Tick& /*tick*/) {
  if (job_.departed.empty()) return;
  tell(all_shards(), Departure{job_.departed}, RoleKind::shard);
  tell(view_.members, Departure{std::exchange(job_.departed, {})});
}

// Does all that the state now allows.
void EventHandler::settle() {
  answer_reducers();
  if (!job_.has_started() || job_.has_ended()) return;
  let_leavers_go();
  while (!job_.has_ended()) {
    publish_placement();
    if (!job_.unconfirmed.empty() || awaits_backups()) break;
    if (!job_.is_published) publish_to_workers();
    if (job_.arrivals.size() < view_.members.size()) break;
    advance();
  }
  if (job_.is_published && !job_.has_ended()) ask_for_spare();
}

JobState& EventHandler::change() {
  result_.is_changed = true;
  return job_;
}

void EventHandler::tell(std::vector<Rank> to, Control message, RoleKind kind) {
  if (!to.empty()) result_.messages.push_back({kind, std::move(to), std::move(message)});
}

void EventHandler::say(Severity severity, std::string line) { result_.lines.emplace_back(severity, std::move(line)); }

bool EventHandler::from_worker(Rank rank, Control& message) {
  auto* arrival = std::get_if<Arrival>(&message);
  if (arrival != nullptr && job_.late_workers.contains(rank)) {
    job_.late_workers[rank].arrival = std::move(*arrival);
    invite_late_workers();
    return true;
  }
  if (!job_.is_member(rank)) return false;
  if (auto* call = std::get_if<Call>(&message)) return take_call(rank, *call);
  if (job_.arrivals.contains(rank) || !(job_.is_published || job_.is_inherited)) return false;
  if (const auto* leave = std::get_if<Leave>(&message)) {
    leave->insists ? let_go(rank) : (void)(job_.leaving[rank] = leave->has_replica);
    if (leave->has_replica) tell(view_.members, CutRequest());
    return true;
  }
  if (arrival == nullptr) return false;
  if (job_.is_inherited && arrival->epoch < view_.epoch) return true;  // The last coordinator had taken it.
  if (arrival->epoch != view_.epoch || arrival->clocks.size() != view_.clocks.size()) return false;
  if (view_.task == Task::resume && arrival->repairs) break_ring();
  job_.arrivals[rank] = std::move(*arrival);
  return true;
}

// All that a member may have missed, in an order that it could have come in. It passes over what it has.
void EventHandler::catch_up(RoleKind kind, Rank rank) {
  const bool is_shard = kind == RoleKind::shard;
  Departure departure;
  for (std::uint32_t worker = 0; worker < view_.workers; ++worker) {
    if (!job_.is_member(Rank{worker})) departure.ranks.push_back(Rank{worker});
  }
  for (const Rank evicted : job_.evicted) tell({rank}, Eviction{evicted, "it was evicted"}, kind);
  tell({rank}, departure, kind);
  if (is_shard || job_.is_published) tell({rank}, job_.placement, kind);
  if (is_shard) return tell({rank}, view_, kind);
  if (job_.is_published) tell_view({rank});
  if (job_.ring == JobState::Ring::lost) tell({rank}, RingLost());
  if (job_.asked_for_spare == rank) tell({rank}, SpareWanted());
}

// Shards first, so that none meets a request from an epoch that it has not heard of.
void EventHandler::publish_to_shards() {
  job_.is_published = job_.is_inherited = false;
  publish_placement();
  tell(all_shards(), view_, RoleKind::shard);
  for (const auto& [rank, shard] : job_.shards) job_.unconfirmed.insert(rank);
}

void EventHandler::publish_to_workers() {
  job_.is_published = true;
  if (std::exchange(job_.has_new_primaries, false) || job_.is_inherited) tell(view_.members, job_.placement);
  tell_view(view_.members);
  invite_late_workers();
}

void EventHandler::tell_view(const std::vector<Rank>& workers) {
  View view = view_;
  if (view.task > Task::open) view.replans.clear();
  std::vector<Rank> plain;
  std::vector<Rank> wanting;
  const bool has_states = !std::ranges::all_of(job_.reduction.states, &std::string::empty);
  for (const Rank rank : workers) (job_.wanting_states.contains(rank) && has_states ? wanting : plain).push_back(rank);
  tell(plain, view);
  if (!wanting.empty()) view.states = job_.reduction.states;
  tell(wanting, view);
  if (job_.is_stopping) tell(workers, Stop());
  if (job_.is_repartition_due && !job_.asked_for_spare && view.task == Task::resume) tell(workers, CutRequest());
}

void EventHandler::invite_late_workers() {
  if (job_.tables.empty() || view_.task != Task::resume) return;
  bool any_waits = false;
  for (auto& [rank, late] : job_.late_workers) {
    if (!std::exchange(late.is_welcomed, true)) tell({rank}, Welcome{rank, job_.tables, job_.wildcard_host});
    any_waits |= late.arrival.has_value();
  }
  if (any_waits) tell(view_.members, CutRequest());
}

// Only at the start of a cut that declares nothing.
void EventHandler::admit_late_workers() {
  const auto is_unfit = [](const auto& entry) { return entry.second.repairs || entry.second.new_table; };
  if (view_.task != Task::resume || std::ranges::any_of(job_.arrivals, is_unfit)) return;
  for (const auto& [rank, late] : std::map(job_.late_workers)) {
    if (!late.arrival) continue;
    job_.late_workers.erase(rank);
    const bool has_all_tables = late.arrival->clocks.size() == job_.tables.size();
    (has_all_tables ? result_.admitted : result_.turned_away).push_back(rank);
    if (!has_all_tables) continue;
    view_.members.insert(std::ranges::upper_bound(view_.members, rank), rank);
    view_.workers = std::max(view_.workers, rank.value + 1);
    job_.workers[rank.value] = late.member;
    job_.arrivals[rank] = *late.arrival;
    tell({rank}, job_.placement);
  }
}

void EventHandler::advance() {
  change();
  if (view_.members.empty()) return (void)(job_.operation = JobState::Ended{job_.failure_after_save});
  admit_late_workers();
  if (job_.is_repartition_due && !has_room_to_repartition(job_)) {
    job_.is_repartition_due = false;
    say(Severity::warning,
        "the shards keep their shares, since they have no room for the rows both before and after a move");
  }
  (*this)(event::Tick());
  job_.wanting_states.clear();
  for (const auto& [rank, arrival] : job_.arrivals) {
    if (!arrival.address.empty()) job_.ring_addresses[rank] = arrival.address;
  }
  try {
    advance_barrier(job_, std::exchange(job_.arrivals, {}), !result_.admitted.empty());
    publish_to_shards();
  } catch (const Error& error) {
    job_.operation = JobState::Ended{Abort::of(error)};
  }
}

void EventHandler::remove(Rank rank) {
  std::erase(change().view.members, rank);
  job_.workers.erase(rank.value);
  job_.arrivals.erase(rank);
  job_.leaving.erase(rank);
  job_.reduction.calls.erase(rank);
  if (job_.ring == JobState::Ring::whole) job_.ring = JobState::Ring::has_gap;
}

void EventHandler::let_go(Rank rank) {
  remove(rank);
  job_.departed.push_back(rank);
  tell({rank}, Departure{{rank}});
  result_.left.emplace_back(RoleKind::worker, rank.value);
}

// A ring member's partition has its other copy on a neighbour.
bool EventHandler::has_last_copy(Rank rank) const {
  const auto& ring = job_.ring_members;
  const auto place = static_cast<std::size_t>(std::ranges::find(ring, rank) - ring.begin());
  if (job_.ring <= JobState::Ring::whole || place == ring.size()) return false;
  if (job_.is_member(ring[(place + 1) % ring.size()]) && job_.is_member(ring[(place + ring.size() - 1) % ring.size()]))
    return false;
  return std::ranges::any_of(std::views::iota(0U, static_cast<std::uint32_t>(job_.tables.size())), [this](auto table) {
    const Plan& plan = job_.plan_of(table);
    return plan.consistency.on_ring && !state_slots(plan, 1).empty() && !suits_butterfly(job_.tables[table]) &&
           !gossips(plan.consistency);
  });
}

void EventHandler::let_leavers_go() {
  const bool is_everyone = job_.leaving.size() == view_.members.size();
  for (const auto& [rank, has_replica] : std::map(job_.leaving)) {
    if (is_everyone || !(has_replica || has_last_copy(rank))) let_go(rank);
  }
  if (job_.arrivals.empty()) return;
  for (const Rank rank : job_.leaving | std::views::keys) tell({rank}, Stay());
  job_.leaving.clear();
}

void EventHandler::break_ring() {
  using Ring = JobState::Ring;
  if (job_.ring == Ring::none || job_.ring == Ring::lost) return;
  change().ring = Ring::lost;
  tell(view_.members, RingLost());
}

bool EventHandler::take_call(Rank rank, Call& call) {
  if (auto* reduce = std::get_if<Reduce>(&call.request)) {
    // One from before the last view is a result whose answer its worker did not wait for.
    if (call.epoch != view_.epoch) return tell({rank}, Reply{.id = call.id}), true;
    if (!job_.reduction.result && reduce->result) change().reduction.result = std::move(reduce->result);
    job_.reduction.calls[rank] = call.id;
    return true;
  }
  const auto* lookup = std::get_if<Lookup>(&call.request);
  if (lookup == nullptr || !job_.ring_addresses.contains(lookup->rank)) return false;
  tell({rank}, Reply{.id = call.id, .texts = {job_.ring_addresses[lookup->rank]}});
  return true;
}

// If the reducer is lost or goes on without a result, the next that waits takes its place.
void EventHandler::answer_reducers() {
  auto& [states, result, calls, reducer] = job_.reduction;
  if (reducer && (!job_.is_member(*reducer) || job_.arrivals.contains(*reducer))) reducer.reset();
  while (!calls.empty() && (result || !reducer)) {
    const auto call = calls.extract(calls.begin());
    tell({call.key()},
         Reply{.id = call.mapped(), .is_final = result.has_value(), .texts = result ? std::vector{*result} : states});
    reducer = call.key();
  }
}

const Plan& JobState::plan_of(std::uint32_t table) const {
  const auto replan = std::ranges::find(view.replans, table, &Replan::table);
  return replan != view.replans.end() ? replan->plan : tables[table].plan;
}

std::string JobState::dialable(const std::string& address) const {
  return with_wildcard_as(address, wildcard_host.empty() ? "127.0.0.1" : wildcard_host);
}

Transition next(JobState state, JobEvent event) {
  Transition result{std::move(state)};
  if (result.state.has_ended()) return result;
  EventHandler handler(result);
  std::visit(handler, event);
  handler.settle();
  return result;
}

}  // namespace paceline

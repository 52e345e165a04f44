#include "runtime/control/job_state.hpp"

namespace paceline {
namespace {

class EventHandler {
 public:
  explicit EventHandler(Transition& result) : result_(result), job_(result.state), view_(job_.view) {}

  void operator()(event::Start& start) {
    job_.operation = JobState::Training();
    view_ = {.epoch = {1},
             .workers = start.workers,
             .shards = std::move(start.shards),
             .shard_threads = start.shard_threads};
    for (std::uint32_t rank = 0; rank < start.workers; ++rank) view_.members.push_back(Rank{rank});
    publish_to_shards();
  }

  void operator()(event::Message& event) {
    const Rank rank{event.rank};
    auto* arrival = std::get_if<Arrival>(&event.message);
    const bool is_awaited = job_.is_member(rank) && job_.is_published && !job_.arrivals.contains(rank);
    if (const auto* seen = std::get_if<ViewSeen>(&event.message)) {
      if (seen->epoch == view_.epoch) job_.unconfirmed.erase(event.rank);
    } else if (arrival != nullptr && job_.late_workers.contains(rank)) {
      job_.late_workers[rank].arrival = std::move(*arrival);
      invite_late_workers();
    } else if (is_awaited && arrival != nullptr && arrival->epoch == view_.epoch &&
               arrival->clocks.size() == view_.clocks.size()) {
      if (view_.task == Task::resume && arrival->repairs) break_ring();
      job_.arrivals[rank] = std::move(*arrival);
    } else if (is_awaited && std::holds_alternative<Leave>(event.message)) {
      remove(rank);
      job_.departed.push_back(rank);
    } else {
      result_.is_refused = !job_.is_member(rank) || !take_call(rank, std::get_if<Call>(&event.message));
    }
  }

  void operator()(const event::LateWorker& late) {
    job_.late_workers[late.rank] = {};
    invite_late_workers();
  }

  void operator()(const Eviction& eviction) {
    if (job_.late_workers.erase(eviction.rank) > 0 || !job_.is_member(eviction.rank)) return;
    tell_shards(eviction);
    tell(view_.members, eviction);
    remove(eviction.rank);
    ++view_.lost;
    break_ring();
  }

  void operator()(const ShardLost& lost) {
    job_.lost_shards[lost.shard].clear();
    job_.unconfirmed.erase(lost.shard);
    tell(view_.members, lost);
  }

  void operator()(event::ShardJoined& shard) { job_.lost_shards[shard.rank] = std::move(shard.address); }

  void operator()(const Stop& stop) {
    job_.is_stopping = true;
    tell(view_.members, stop);
  }

  // Workers mostly leave together, and one message for each to each would be too many.
  void operator()(const event::Tick& /*tick*/) {
    if (!job_.departed.empty()) tell(view_.members, Departure{std::exchange(job_.departed, {})});
  }

  // Does all that the state now allows.
  void settle() {
    answer_reducers();
    const auto has_come = [](const auto& replacement) { return !replacement.second.empty(); };
    while (job_.has_started() && !std::holds_alternative<JobState::Ended>(job_.operation) && job_.unconfirmed.empty()) {
      if (!job_.is_published) publish_to_workers();
      if (job_.arrivals.size() < view_.members.size() || !std::ranges::all_of(job_.lost_shards, has_come)) return;
      advance();
    }
  }

 private:
  void tell(std::vector<Rank> to, Control message, RoleKind kind = RoleKind::worker) {
    if (!to.empty()) result_.messages.push_back({kind, std::move(to), std::move(message)});
  }

  // One that replaces another hears nothing until a view has it.
  std::vector<Rank> tell_shards(Control message) {
    std::vector<Rank> shards;
    for (std::uint32_t shard = 0; shard < view_.shards.size(); ++shard) {
      if (!job_.lost_shards.contains(shard)) shards.push_back(Rank{shard});
    }
    tell(shards, std::move(message), RoleKind::shard);
    return shards;
  }

  // Its size must not grow with the job, but where links are made anyway.
  [[nodiscard]] View view_to_send() const {
    View view = view_;
    if (view.task <= Task::open || view.epoch == Epoch{1}) return view;
    view.shards.clear();
    view.replans.clear();
    return view;
  }

  // Shards first, so that none meets a request from an epoch that it has not heard of.
  void publish_to_shards() {
    job_.is_published = false;
    for (const Rank shard : tell_shards(view_to_send())) job_.unconfirmed.insert(shard.value);
  }

  void publish_to_workers() {
    job_.is_published = true;
    View view = view_to_send();
    std::vector<Rank> plain;
    std::vector<Rank> wanting;
    const bool has_states = !std::ranges::all_of(job_.reduction.states, &std::string::empty);
    for (const Rank rank : view.members)
      (job_.wanting_states.erase(rank) > 0 && has_states ? wanting : plain).push_back(rank);
    tell(plain, view);
    if (!wanting.empty()) view.states = job_.reduction.states;
    tell(wanting, view);
    for (const auto& lost : job_.lost_shards) tell(view.members, ShardLost{lost.first});  // The view still has it.
    if (job_.is_stopping) tell(view.members, Stop());
    invite_late_workers();
  }

  void invite_late_workers() {
    if (job_.tables.empty() || view_.task != Task::resume) return;
    bool any_waits = false;
    for (auto& [rank, late] : job_.late_workers) {
      if (!std::exchange(late.is_welcomed, true)) tell({rank}, Welcome{rank, job_.tables});
      any_waits |= late.arrival.has_value();
    }
    if (any_waits) tell(view_.members, CutRequest());
  }

  // Only at the start of a cut that declares nothing.
  void admit_late_workers() {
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
      job_.arrivals[rank] = *late.arrival;
    }
  }

  void advance() {
    const auto replaced = std::exchange(job_.lost_shards, {});
    for (const auto& [shard, address] : replaced) {
      tell({Rank{shard}}, Welcome{Rank{shard}, job_.tables}, RoleKind::shard);
      view_.shards[shard] = address;
    }
    if (view_.members.empty()) return (void)(job_.operation = JobState::Ended());
    admit_late_workers();
    job_.departed.clear();
    for (const auto& [rank, arrival] : job_.arrivals) job_.ring_addresses[rank] = arrival.address;
    try {
      advance_barrier(job_, std::exchange(job_.arrivals, {}), !replaced.empty(), !result_.admitted.empty());
      publish_to_shards();
    } catch (const Error& error) {
      job_.operation = JobState::Ended{Abort{error.what(), error.kind()}};
    }
  }

  void remove(Rank rank) {
    std::erase(view_.members, rank);
    job_.arrivals.erase(rank);
    job_.reduction.calls.erase(rank);
    if (job_.ring == JobState::Ring::whole) job_.ring = JobState::Ring::has_gap;
  }

  void break_ring() {
    using Ring = JobState::Ring;
    if (job_.ring != Ring::none && std::exchange(job_.ring, Ring::lost) != Ring::lost) tell(view_.members, RingLost());
  }

  bool take_call(Rank rank, Call* call) {
    if (auto* reduce = call != nullptr ? std::get_if<Reduce>(&call->request) : nullptr) {
      if (!job_.reduction.result) job_.reduction.result = std::move(reduce->result);
      job_.reduction.calls[rank] = call->id;
      return true;
    }
    const auto* lookup = call != nullptr ? std::get_if<Lookup>(&call->request) : nullptr;
    if (lookup == nullptr || !job_.ring_addresses.contains(lookup->rank)) return false;
    tell({rank}, Reply{.id = call->id, .texts = {job_.ring_addresses[lookup->rank]}});
    return true;
  }

  // If the reducer is lost or goes on without a result, the next that waits takes its place.
  void answer_reducers() {
    auto& [states, calls, reducer, result] = job_.reduction;
    if (reducer && (!job_.is_member(*reducer) || job_.arrivals.contains(*reducer))) reducer.reset();
    while (!calls.empty() && (result || !reducer)) {
      const auto call = calls.extract(calls.begin());
      tell({call.key()},
           Reply{.id = call.mapped(), .is_final = result.has_value(), .texts = result ? std::vector{*result} : states});
      reducer = call.key();
    }
  }

  Transition& result_;
  JobState& job_;
  View& view_;
};

}  // namespace

Transition next(JobState state, JobEvent event) {
  Transition result{std::move(state)};
  if (std::holds_alternative<JobState::Ended>(result.state.operation)) return result;
  EventHandler handler(result);
  std::visit(handler, event);
  handler.settle();
  return result;
}

}  // namespace paceline

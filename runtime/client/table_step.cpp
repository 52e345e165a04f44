// One step of a WorkerTable: from marking its tensors to the last chunk's answer.

#include <algorithm>

#include <boost/asio/post.hpp>

#include "runtime/client/gpu_copy.hpp"
#include "runtime/client/worker_role.hpp"
#include "runtime/client/worker_table.hpp"

namespace paceline {

void WorkerTable::begin(Operation operation, std::uint64_t samples) {
  require_idle();
  if (samples > max_push_samples) throw input_error("a step has {} samples, and the limit is 2^40", samples);
  if (codec_ && pushes(operation)) partition_->preserve_all();
  if (!push_order_.empty() && ordered_in_ != role_.view().epoch) arrange_chunks();
  busy_ = true;
  finishing_ = false;
  fragment_.reset();
  request_ = {.operation = operation,
              .skips_look_ahead = skips_look_ahead_ ? std::uint8_t{1} : std::uint8_t{0},
              .epoch = role_.view().epoch,
              .lowest_read = lowest_read_,
              .clock = clock_,
              .samples = samples,
              .position = samples_};
  marked_chunks_ = ready_chunks_ = 0;
  unfinished_ = layout_.chunks.size();
  chunks_done_ = 0;
  has_read_ = false;
  result_ = {};
  role_.progress().note_progress();
  began_ = role_.event_time();
  for (auto& mark : marks_) mark.store(Mark::none, std::memory_order_relaxed);
  if (gpu_) gpu_->begin();
  route_->begin();
}

void WorkerTable::begin_fragment(std::uint32_t fragment, std::uint64_t samples) {
  if (on_ring()) throw input_error("table '{}' has no shards, so it travels only as a whole", spec_.name);
  if (const auto fragments = spec_.plan.consistency.fragments; fragment >= fragments) {
    throw input_error("table '{}' has {} fragments, so there is no fragment {}", spec_.name, fragments, fragment);
  }
  begin(Operation::push_pull, samples);
  fragment_ = fragment;
  for (std::uint32_t place = 0; place < marks_.size(); ++place) {
    if (layout_.tensor_fragments[place] != fragment) mark(place, Mark::unused);
  }
}

void WorkerTable::mark(std::uint32_t place, Mark mark) {
  if (gpu_) gpu_->mark(place);
  auto before = Mark::none;
  if (!marks_[place].compare_exchange_strong(before, mark)) {
    throw input_error("tensor '{}' was marked twice in one step", spec_.tensors[place].name);
  }
  // At most one handler is on its way, so its memory can be ours.
  if (doorbell_rung_.exchange(true)) return;
  boost::asio::post(role_.loop(), placed_in(doorbell_, [this, alive = role_.shared_from_this()] {
                      doorbell_rung_.store(false);
                      send_ready();
                    }));
}

bool WorkerTable::is_marked(const Chunk& chunk) const {
  return finishing_ ||
         std::ranges::all_of(chunk.segments, [this](const Segment& segment) { return is_marked(segment.tensor); });
}

std::uint64_t WorkerTable::used_segments(const Chunk& chunk) const {
  std::uint64_t used = 0;
  for (std::size_t i = 0; i < chunk.segments.size() && request_.samples > 0; ++i) {
    if (marks_[chunk.segments[i].tensor].load() != Mark::unused) used |= std::uint64_t{1} << i;
  }
  return used;
}

// All workers keep to one order. Otherwise two could fill their windows with different chunks, and a round would wait
// for ever for a push that has no credit.
void WorkerTable::send_ready() {
  if (role_.calls_cut() && pushes(request_.operation)) request_.calls_cut = 1;
  // A copy thread may come back when the role is about to go, and a link must not be left holding its transfers.
  if (!busy_ || is_cut_short() || role_.ending()) return;
  while (marked_chunks_ < layout_.chunks.size() && is_marked(layout_.chunks[order_[marked_chunks_]])) ++marked_chunks_;
  const auto end = gpu_ ? gpu_->release(marked_chunks_) : marked_chunks_;
  for (; !is_cut_short() && ready_chunks_ < end; ++ready_chunks_) {
    role_.progress().note_progress();
    const auto chunk = order_[ready_chunks_];
    ready_at_[chunk] = role_.span_start();
    route_->on_ready(chunk, used_segments(layout_.chunks[chunk]));
    if (gpu_ && ready_chunks_ + 1 == layout_.chunks.size()) gpu_ended_ = role_.age();
  }
}

void WorkerTable::chunk_changed(std::uint32_t chunk) {
  if (gpu_) gpu_->on_arrival(chunk);
}

void WorkerTable::chunk_done(std::uint32_t chunk, const Outcome& outcome) {
  role_.record_span(ready_at_[chunk], index_, ChunkId{chunk});
  samples_ = std::max(samples_, outcome.position);
  result_.staleness = std::max(result_.staleness, outcome.staleness);
  result_.chunks_refused += outcome.refused ? 1 : 0;
  result_.chunks_dropped += outcome.dropped ? 1 : 0;
  result_.cut_due |= outcome.cut_due;
  result_.looked_ahead |= outcome.looks_ahead;
  if (const auto version = outcome.version) {
    lowest_read_ = std::exchange(has_read_, true) ? std::min(lowest_read_, *version) : *version;
  }
  ++chunks_done_;
  count_down();
}

Done& WorkerTable::count_up(Transfer& transfer, LocalSpan payload) {
  transfer.table = this;
  result_.bytes_pushed += payload.bytes;
  ++unfinished_;
  return transfer;
}

void WorkerTable::note_progress() {
  progressed_ = true;
  role_.progress().note_progress();
}

void WorkerTable::count_down() {
  note_progress();
  if (--unfinished_ == 0) role_.notify();
}

void WorkerTable::send_rest() {
  if (!std::exchange(finishing_, true) && gpu_) gpu_->mark_the_rest();
  send_ready();
}

// The deadline starts afresh with each call.
awaitable<void> WorkerTable::await_progress() {
  send_rest();
  progressed_ = false;
  return role_.until([this] { return is_over() || progressed_; }, role_.backstop(),
                     [this] { return role_.overdue(waits_for_gpu() ? "its GPU" : route_->awaited()); });
}

// Returns false if the ring broke first.
bool WorkerTable::conclude() {
  busy_ = false;
  if (is_cut_short()) return false;
  chunks_done_ = 0;
  return true;
}

awaitable<void> WorkerTable::fetch() {
  begin(Operation::fetch);
  do {
    co_await await_progress();
  } while (!is_over());
  if (route_->must_reopen() != nullptr) co_await reopen();
  if (!conclude()) throw PeerLost("the ring is broken");
}

// Most steps are over after one wait, and make no other frame than this one and that wait's, which Asio recycles.
awaitable<StepResult> WorkerTable::finish(std::shared_ptr<void> /*owner*/, std::optional<Operation> operation,
                                          std::uint64_t samples) {
  if (operation) {
    role_.require_usable();
    begin(*operation, samples);
  }
  const ChunkRequest step = request_;
  const auto began = began_;
  const auto computed = role_.event_time();
  try {
    send_rest();
    if (!is_over() && !role_.failure()) co_await role_.next_change();
    const bool is_plain = is_over() && !role_.failure() && !is_cut_short() && route_->must_reopen() == nullptr;
    if (!is_plain || !conclude()) co_await see_through(step);
  } catch (const boost::system::system_error& error) {
    if (error.code() == boost::asio::error::operation_aborted) role_.abort_as_cancelled();
    throw;
  }
  if (role_.events().is_open()) record_step(step, began, computed);
  if (pushes(step.operation)) {
    clock_ = step.clock + 1;
    role_.progress().note_step(index_, result_.staleness, result_.bytes_pushed);
  }
  co_return result_;
}

awaitable<void> WorkerTable::see_through(ChunkRequest step) {
  while (true) {
    co_await await_progress();
    if (!is_over()) continue;
    if (route_->must_reopen() != nullptr) co_await reopen();
    if (conclude()) break;
    const bool is_whole = co_await role_.repair_ring(*this);
    if (clock_ > step.clock) {
      result_ = {.cut_due = role_.view().cut_due, .incomplete = !is_whole};
      break;
    }
    begin(step.operation);  // Some survivor has yet to take this step. The old ring has spoilt our gradient.
    result_.chunks_dropped = step.samples > 0 ? layout_.chunks.size() : 0;
  }
}

void WorkerTable::record_step(const ChunkRequest& step, std::chrono::microseconds began,
                              std::chrono::microseconds computed) {
  computed = std::max(computed, gpu_ended_);  // The program had only given the GPU its work.
  const auto wait = role_.age() - computed;
  if (pushes(step.operation)) {
    const auto staleness = step.operation == Operation::push ? std::nullopt : std::optional(result_.staleness);
    role_.events().record(EventLog::Step{began, index_, step.clock, step.samples, computed - began, wait, staleness});
  } else {
    role_.events().record(EventLog::Pull{computed, index_, step.clock, wait, result_.staleness});
  }
}

}  // namespace paceline

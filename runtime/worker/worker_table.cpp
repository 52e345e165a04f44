#include "runtime/worker/worker_table.hpp"

#include <algorithm>

#include <boost/asio/post.hpp>

#include "runtime/worker/worker_role.hpp"

namespace paceline {

WorkerTable::WorkerTable(WorkerRole& role, std::size_t index, TableSpec spec, std::vector<std::uint32_t> declared)
    : role_(role),
      index_(index),
      spec_(std::move(spec)),
      declared_(std::move(declared)),
      layout_(spec_, static_cast<std::uint32_t>(role.shards().size())),
      weights_(Arena::allocate(layout_.bytes, Sharing::write)),
      gradients_(Arena::allocate(layout_.bytes, Sharing::read)),
      requests_(layout_.chunks.size()),
      marks_(spec_.tensors.size()) {
  for (Request& request : requests_) request.table = this;
  for (Peer* shard : role.shards()) {
    shard->send(Attach{static_cast<std::uint32_t>(index), shard->link().expose(weights_->span())});
  }
}

std::uint32_t WorkerTable::place_of(std::size_t tensor) const {
  if (tensor >= declared_.size()) {
    throw input_error("table '{}' has {} tensors, so there is no tensor {}", spec_.name, declared_.size(), tensor);
  }
  return declared_[tensor];
}

std::span<float> WorkerTable::part(Arena& arena, std::uint32_t place) const {
  return {arena.floats() + layout_.tensor_offsets[place], spec_.tensors[place].count()};
}

void WorkerTable::require_idle() const {
  if (busy_) throw input_error("table '{}' has an operation under way; finish that first", spec_.name);
}

void WorkerTable::begin(Operation operation, std::uint64_t samples, std::uint32_t array) {
  require_idle();
  busy_ = true;
  finishing_ = false;
  message_ = {.operation = operation,
              .generation = role_.generation(),
              .array = array,
              .clock = clock_,
              .samples = samples,
              .position = samples_};
  sent_ = 0;
  events_to_come_ = 2 * requests_.size();
  result_ = {};
  began_ = role_.age();
  for (auto& mark : marks_) mark.store(Mark::none, std::memory_order_relaxed);
}

void WorkerTable::mark(std::uint32_t place, Mark mark) {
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

// Empty while a tensor of the chunk is not ready.
std::optional<std::uint64_t> WorkerTable::used_segments(const Chunk& chunk) const {
  std::uint64_t used = 0;
  for (std::size_t i = 0; i < chunk.segments.size(); ++i) {
    const Mark mark = marks_[chunk.segments[i].tensor].load();
    if (mark == Mark::none && !finishing_) return std::nullopt;
    if (mark != Mark::unused && message_.samples > 0) used |= std::uint64_t{1} << i;
  }
  return used;
}

// All workers keep to one order. Otherwise two could fill their windows with different chunks, and a round would wait
// for ever for a push that has no credit.
void WorkerTable::send_ready() {
  for (; busy_ && sent_ < requests_.size(); ++sent_) {
    const Chunk& chunk = layout_.chunks[sent_];
    const auto used = used_segments(chunk);
    if (!used) return;
    message_.chunk = ChunkId{static_cast<std::uint32_t>(sent_)};
    message_.used = *used;
    LocalSpan payload;
    if (*used != 0 || message_.operation == Operation::store) {
      payload = (*used != 0 ? gradients_ : weights_)->span().subspan(chunk.offset_bytes(), chunk.bytes());
    }
    result_.bytes_pushed += payload.bytes;
    requests_[sent_].unanswered = true;
    role_.shards()[chunk.shard]->link().lend(Header::of(lane_of_table(index_), message_), payload, requests_[sent_]);
  }
}

void WorkerTable::on_reply(std::uint32_t shard, const ChunkReply& reply, std::size_t bytes) {
  const auto index = reply.chunk.value;
  if (index >= requests_.size() || layout_.chunks[index].shard != shard || reply.generation != message_.generation ||
      (bytes != 0 && bytes != layout_.chunks[index].bytes()) || !std::exchange(requests_[index].unanswered, false)) {
    throw out_of_turn();
  }
  samples_ = std::max(samples_, reply.position);
  result_.staleness = std::max(result_.staleness, reply.staleness);
  result_.chunks_refused += reply.refused;
  count_down();
}

void WorkerTable::count_down() {
  if (--events_to_come_ == 0) role_.notify();
}

awaitable<StepResult> WorkerTable::finish() {
  const auto computed = role_.age();
  finishing_ = true;
  send_ready();
  co_await role_.until([this] { return events_to_come_ == 0; }, role_.backstop(), [this] { return complaint(); });
  busy_ = false;
  if (pushes(message_.operation)) {
    role_.events().record(EventLog::Step{began_, index_, clock_, message_.samples, computed - began_,
                                         role_.age() - computed, result_.staleness});
    clock_ = clock_ + 1;
  }
  co_return result_;
}

std::string WorkerTable::complaint() const {
  const auto first =
      std::ranges::find_if(requests_, [](const Request& one) { return one.unanswered || one.notes.busy; });
  const auto shard = layout_.chunks[static_cast<std::size_t>(first - requests_.begin())].shard;
  return fmt::format("{} has not answered {} in {:g} s; look at that process, or raise the wait timeout",
                     role_.shards()[shard]->name(), role_.name(), seconds(role_.backstop()));
}

}  // namespace paceline

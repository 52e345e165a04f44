// How a dense table's primary keeps its backup current, and how that one follows and takes over.

#include <cstring>

#include "runtime/server/record_packing.hpp"
#include "runtime/server/shard_table.hpp"

namespace paceline {
namespace {

// Enough to keep a link busy while completions come back, or as many as a long link needs.
std::uint32_t records_in_flight(const TableSpec& spec) { return std::max(spec.window, 8U); }

PushSummary summary_of(const Contribution& push) { return {push.used, push.samples, push.position, push.worker, 1}; }

Contribution push_in(const PushSummary& summary, const float* gradient) {
  return {summary.worker, gradient, summary.used, summary.samples, summary.position};
}

}  // namespace

std::size_t ShardTable::record_bytes() const {
  return round_up(sizeof(DecidedUpdate) + largest_bytes(chunks_) + max_workers * sizeof(LastPush), 64);
}

bool ShardTable::is_logged(std::uint32_t chunk) const {
  return backup_.peer() != nullptr && chunk < copied_chunks_ && !is_draining_;
}

// Each backup gets memory of its own, since one that is only frozen may yet read what it was lent.
void ShardTable::make_records() {
  const std::size_t outgoing_records = records_in_flight(spec_);
  last_records_ = std::exchange(records_, Arena::allocate(outgoing_records * record_bytes(), Sharing::read));
  backup_.peer()->link().prepare(*records_);
  outgoing_.resize(outgoing_records);
  for (std::size_t at = 0; at < outgoing_records; ++at) {
    outgoing_[at].table = this;
    outgoing_[at].memory = records_->span().subspan(at * record_bytes(), record_bytes());
    outgoing_[at].is_abandoned = false;
  }
}

// Null if all are in use.
ShardTable::Outgoing* ShardTable::free_record() {
  const auto found =
      std::ranges::find_if(outgoing_, [](const Outgoing& each) { return !each.notes.busy && !each.is_abandoned; });
  return found != outgoing_.end() ? &*found : nullptr;
}

void ShardTable::Outgoing::on_done(bool sent) {
  is_abandoned = !sent && notes.payload.arena == table->records_.get();
  table->on_progress();
}

// Both copies then run the rule on the same numbers.
Contribution ShardTable::stage(std::uint32_t chunk, Outgoing& record) {
  auto* gradient = codec_ ? unpacked_.data() : reinterpret_cast<float*>(record.memory.data + sizeof(DecidedUpdate));
  if (parts_.size() > 1) return partition_->updater().sum(chunk, parts_, gradient);
  Contribution push = parts_.front();
  if (push.used != 0) std::copy_n(std::exchange(push.gradient, gradient), chunks_[chunk].count, gradient);
  return push;
}

ChunkProgress ShardTable::progress_of(std::uint32_t chunk) const {
  const ChunkState& state = states_[chunk];
  const auto [version, gathered, gatherers] = state.scheduler.counts();
  return {state.samples, version, gathered, gatherers, state.cut_due ? 1U : 0U};
}

LastPush ShardTable::last_push(std::uint32_t chunk, Rank worker) const {
  const auto [clock, gathered_at] = states_[chunk].scheduler.position(worker);
  const Request& request = states_[chunk].requests[worker.value];
  return {clock, gathered_at, static_cast<std::uint16_t>(worker.value), request.was_refused, request.was_dropped};
}

// In the place of their sum, if they are shorter, as a few pushes in few bits are.
void ShardTable::pack_codes(std::uint32_t chunk, std::byte* to, DecidedUpdate& update) {
  const auto& requests = states_[chunk].requests;
  std::size_t bytes = 0;
  for (const Contribution& part : parts_) {
    const Request& request = requests[part.worker.value];
    if (part.used != 0 && (request.message.is_coded == 0 || part.gradient != gradient_of(chunk, part.worker))) return;
    bytes += sizeof(PushSummary) + request.payload.bytes().size();
  }
  if (bytes >= update.gradient_bytes) return;
  for (const Contribution& part : parts_) {
    const PushSummary summary = summary_of(part);
    std::memcpy(to, &summary, sizeof summary);
    to = std::ranges::copy(requests[part.worker.value].payload.bytes(), to + sizeof summary).out;
  }
  update.packing = Packing::codes;
  update.gradient_bytes = static_cast<std::uint32_t>(bytes);
}

// Returns their sum, with the bits of the primary's; or null if they are malformed.
const float* ShardTable::unpack_codes(std::uint32_t chunk, std::span<const std::byte> codes) {
  parts_.clear();
  while (codec_ && codes.size() >= sizeof(PushSummary)) {
    PushSummary summary;
    std::memcpy(static_cast<void*>(&summary), codes.data(), sizeof summary);
    codes = codes.subspan(sizeof summary);
    parts_.push_back(push_in(summary, codec_->take_gradient(summary.worker, chunk, summary.used, codes)));
    if (parts_.back().gradient == nullptr) return nullptr;
  }
  if (parts_.empty()) return nullptr;
  return parts_.size() > 1 ? partition_->updater().sum(chunk, parts_, unpacked_.data()).gradient : parts_[0].gradient;
}

void ShardTable::send_record(std::uint32_t chunk, const Ruling& ruling, std::span<const Contribution> push,
                             const Occasion& occasion, Outgoing& record) {
  DecidedUpdate update{.progress = progress_of(chunk),
                       .push = push.empty() ? PushSummary() : summary_of(push.front()),
                       .weight = occasion.weight,
                       .chunk = chunk,
                       .members = static_cast<std::uint32_t>(occasion.members),
                       .pushes = static_cast<std::uint32_t>(occasion.pushes),
                       .action = static_cast<std::uint32_t>(ruling.action)};
  if (update.push.used != 0) update.gradient_bytes = static_cast<std::uint32_t>(chunks_[chunk].bytes());
  if (update.push.used != 0 && codec_) {
    pack_gradient(chunks_[chunk], unpacked_.data(), record.memory.data + sizeof update, update);
    pack_codes(chunk, record.memory.data + sizeof update, update);
  }
  std::memcpy(record.memory.data, &update, sizeof update);
  std::size_t bytes = sizeof update + update.gradient_bytes;
  for (const Rank worker : ruling.pushes) {
    const LastPush last = last_push(chunk, worker);
    std::memcpy(record.memory.data + std::exchange(bytes, bytes + sizeof last), &last, sizeof last);
  }
  states_[chunk].record = backup_.lend(index_, record.memory.subspan(0, bytes), record);
}

// A table that has moved to a ring is filled afresh if it comes back.
void ShardTable::begin_copy() {
  make_records();
  copied_chunks_ = spec_.plan.consistency.on_ring ? static_cast<std::uint32_t>(states_.size()) : 0;
}

bool ShardTable::copy_more() {
  if (copied_chunks_ == states_.size()) return false;
  const auto chunk = copied_chunks_++;
  Record::ChunkCopy copy{static_cast<std::uint32_t>(index_), chunk, progress_of(chunk)};
  for (const Rank worker : members_) copy.workers.push_back(last_push(chunk, worker));
  std::deque<Block> blocks;
  partition_->copy(chunk, {}, blocks);
  copy.blocks.assign(std::move_iterator(blocks.begin()), std::move_iterator(blocks.end()));
  if (const Contribution& gathered = partition_->updater().gathered(chunk); gathered.samples > 0) {
    copy.gathered = summary_of(gathered);
    copy.gathered_values.assign(gathered.gradient, gathered.gradient + chunks_[chunk].count);
  }
  backup_.append(std::move(copy));
  return true;
}

// Single pushes all pass this one link, so it has more room than a worker's.
void ShardTable::expect_records(Peer& primary) {
  if (chunks_.empty()) return;
  const auto slots = inbox_window(spec_, primary.link().info().transport, chunks_, 1).slots;
  primary.link().open_inbox(lane_of_table(index_), {std::min(2 * slots, records_in_flight(spec_)), record_bytes()});
}

void ShardTable::follow(std::uint32_t chunk, const ChunkProgress& progress) {
  if (chunk >= states_.size()) throw out_of_turn();
  states_[chunk].samples = progress.samples;
  states_[chunk].cut_due = progress.cut_due != 0;
  states_[chunk].scheduler.follow({progress.version, progress.gathered, progress.gatherers});
}

void ShardTable::follow(std::uint32_t chunk, const LastPush& last) {
  ChunkState& state = states_[chunk];
  if (last.worker >= state.requests.size()) throw out_of_turn();
  state.scheduler.follow(Rank{last.worker}, {last.next_clock, last.gathered_at});
  state.requests[last.worker].was_refused = last.refused;
  state.requests[last.worker].was_dropped = last.dropped;
}

void ShardTable::follow(const Record::Body& record) {
  const auto& copy = std::get<Record::ChunkCopy>(record);
  follow(copy.chunk, copy.progress);
  for (const LastPush& last : copy.workers) follow(copy.chunk, last);
  for (const Block& block : copy.blocks) partition_->install(block);
  if (copy.gathered.is_present == 0) return;
  if (copy.gathered_values.size() != chunks_[copy.chunk].count) throw out_of_turn();
  partition_->updater().gather(copy.chunk, push_in(copy.gathered, copy.gathered_values.data()));
}

void ShardTable::follow(std::span<const std::byte> payload) {
  DecidedUpdate update;
  if (payload.size() < sizeof update) throw out_of_turn();
  std::memcpy(static_cast<void*>(&update), payload.data(), sizeof update);
  const auto chunk = update.chunk;
  follow(chunk, update.progress);
  const auto start = sizeof update + update.gradient_bytes;
  if (payload.size() < start || update.push.worker.value >= readers_.size()) throw out_of_turn();
  for (auto rest = payload.subspan(start); rest.size() >= sizeof(LastPush); rest = rest.subspan(sizeof(LastPush))) {
    LastPush last;
    std::memcpy(static_cast<void*>(&last), rest.data(), sizeof last);
    follow(chunk, last);
  }
  const auto packed = payload.subspan(sizeof update, update.gradient_bytes);
  Contribution push = push_in(update.push, update.packing == Packing::codes
                                               ? unpack_codes(chunk, packed)
                                               : unpack_gradient(chunks_[chunk], update, packed, unpacked_));
  if (push.gradient == nullptr) throw out_of_turn();
  push.peak = partition_->updater().inspect(chunks_[chunk], push.gradient, push.used);
  (void)execute(chunk, static_cast<Ruling::Action>(update.action), {&push, update.push.is_present != 0 ? 1U : 0U},
                {update.members, update.pushes, update.weight});
}

std::span<const float> ShardTable::read(Rank worker, const BackupRead& wanted) const {
  const auto chunk = wanted.chunk.value < own_index_.size() ? own_index_[wanted.chunk.value] : states_.size();
  if (chunk >= states_.size()) return {};
  const Scheduler& scheduler = states_[chunk].scheduler;
  if (!scheduler.takes_part(worker) || scheduler.clock(worker) != wanted.clock) return {};
  return {store_->weights(chunk), chunks_[chunk].count};
}

// What each worker last read is not copied. So the corrections and the look-ahead start afresh, as at a cut.
void ShardTable::take_over() {
  is_primary_ = true;
  if (backup_.peer() != nullptr) make_records();
  restart_reads(true);
  for (std::uint32_t chunk = 0; chunk < states_.size(); ++chunk) {
    states_[chunk].scheduler.take_over();
    unsettle(chunk);
  }
  settle();
}

}  // namespace paceline

#include "runtime/server/shard_table.hpp"

#include <algorithm>
#include <cmath>

namespace paceline {
namespace {

constexpr std::uint32_t not_ours = ~std::uint32_t{0};
// Enough to keep a link busy while completions come back.
constexpr std::size_t reply_window = 4;

bool is_repeat(const ChunkRequest& request, Clock next) {
  return request.is_resent != 0 && pushes(request.operation) && request.clock + 1 == next;
}

const float* floats_of(const Lease& lease) { return reinterpret_cast<const float*>(lease.bytes().data()); }

}  // namespace

ShardTable::ShardTable(Role& role, BackupWriter& backup, std::size_t index, const TableSpec& spec, std::uint32_t owner,
                       std::uint32_t owners)
    : role_(role), backup_(backup), index_(index), spec_(spec), layout_(spec, owners) {
  for (std::uint32_t id = 0; id < chunks_.size(); ++id) {
    const bool is_ours = chunks_[id].owner == owner;
    own_index_.push_back(is_ours ? static_cast<std::uint32_t>(states_.size()) : not_ours);
    if (is_ours) states_.push_back({ChunkId{id}, Scheduler({}, 0)});
  }
  layout_ = layout_.part_of(owner);
  store_ = std::make_shared<ChunkStore>(chunks_.size(), largest_bytes(chunks_), 0);
  unsettled_.reserve(chunks_.size());
  blocked_.set_capacity(chunks_.size());
  copied_chunks_ = static_cast<std::uint32_t>(chunks_.size());
  captures_ =
      Captures({chunks_.size(), [this](std::size_t chunk) -> const Scheduler& { return states_[chunk].scheduler; },
                [this](std::size_t chunk) { return std::span(store_->weights(chunk), chunks_[chunk].count); }});
  take_plan(spec.plan);
}

void ShardTable::set_samples(std::uint64_t samples) {
  for (ChunkState& state : states_) state.samples = samples;
}

std::shared_ptr<DensePartition> ShardTable::take_plan(const Plan& plan) {
  spec_.plan = plan;
  std::size_t floats = 0;
  for (const auto& tensor : spec_.tensors) floats += tensor.count();
  corrector_ = std::make_unique<Corrector>(plan, chunks_, floats);
  codec_ = is_compressed(plan) ? std::make_unique<ShardCodec>(spec_, chunks_, *store_) : nullptr;
  const double ahead = look_ahead_of(plan);
  look_ahead_ = ahead > 0 ? std::make_unique<LookAhead>(ahead, chunks_) : nullptr;
  unpacked_.resize(codec_ ? largest_bytes(chunks_) / sizeof(float) : 0);
  prediction_.resize(codec_ && look_ahead_ ? largest_bytes(chunks_) / sizeof(float) : 0);
  for (ChunkState& state : states_) {
    state.scheduler = Scheduler(plan.consistency, 0, make_policy(plan.consistency, role_.options().plugins));
  }
  return std::exchange(partition_, std::make_shared<DensePartition>(spec_, layout_, store_));
}

void ShardTable::drain(const View& next) {
  if (std::ranges::any_of(readers_, [](const Reader& reader) { return reader.unanswered > 0; })) throw out_of_turn();
  for (std::uint32_t chunk = 0; chunk < states_.size(); ++chunk) {
    for (const Rank worker : members_) states_[chunk].scheduler.on_rest(worker);
    unsettle(chunk);
  }
  // A backup does not hear who has gone meanwhile, so both go by the next view.
  const auto members = std::exchange(members_, next.members);
  is_draining_ = true;
  settle();
  is_draining_ = false;
  members_ = members;
}

void ShardTable::grow(const View& view) {
  for (ChunkState& state : states_) state.requests.resize(view.workers);
  parts_.reserve(view.workers);
  while (readers_.size() < view.workers) {
    Reader& reader = readers_.emplace_back();
    reader.due.set_capacity(chunks_.size());
    reader.replies.resize(std::min(reply_window, chunks_.size()));
    for (Reply& reply : reader.replies) {
      reply.table = this;
      reply.worker = Rank{static_cast<std::uint32_t>(readers_.size() - 1)};
    }
  }
  // The link of a worker that is gone may not have given its last replies back yet.
  std::size_t pins = view.members.size() * std::min(reply_window, chunks_.size());
  for (std::uint32_t rank = 0; rank < readers_.size(); ++rank) {
    if (std::ranges::binary_search(view.members, Rank{rank})) continue;
    for (const Reply& reply : readers_[rank].replies) pins += reply.pinned ? 1 : 0;
  }
  store_->allow_pins(pins);
  for (const Reader& reader : readers_) {
    if (reader.peer == nullptr) continue;
    for (const auto& arena : store_->arenas()) reader.peer->link().prepare(*arena);
  }
}

void ShardTable::on_view(const View& view) {
  if (view.workers != readers_.size() || view.members != members_) grow(view);
  epoch_ = view.epoch;
  members_ = view.members;
  partition_->set_members(view.workers, view.members);
  view_clock_ = view.clocks[index_];
  if (codec_) codec_->restart(view.members, view.task < Task::read);
  for (ChunkState& state : states_) {
    state.scheduler.restart(view.members, view_clock_);
    state.cut_due = false;
  }
  // To resume, the workers have these weights, whichever view they read them in.
  if (is_primary_) restart_reads(view.task == Task::resume);
}

void ShardTable::restart_reads(bool have_read) {
  corrector_->restart(static_cast<std::uint32_t>(readers_.size()), members_);
  if (look_ahead_) look_ahead_->restart();
  for (std::size_t chunk = 0; have_read && chunk < chunks_.size(); ++chunk) {
    for (const Rank worker : members_) corrector_->on_read(chunk, worker, store_->weights(chunk), view_clock_);
  }
}

void ShardTable::attach(Peer& worker, RemoteSpan weights) {
  Reader& reader = readers_[worker.rank()];
  if (reader.unanswered > 0 || weights.bytes != layout_.bytes) throw out_of_turn();
  reader.weights = weights;
  // It attaches again when the table comes back from a ring.
  if (std::exchange(reader.peer, &worker) != nullptr || chunks_.empty()) return;
  for (const auto& arena : store_->arenas()) worker.link().prepare(*arena);
  worker.link().open_inbox(lane_of_table(index_),
                           inbox_window(spec_, worker.link().info().transport, chunks_, members_.size()));
}

std::uint32_t ShardTable::checked_chunk(Rank worker, const ChunkRequest& request, const Lease& payload) const {
  const auto chunk = request.chunk.value < own_index_.size() ? own_index_[request.chunk.value] : not_ours;
  if (chunk == not_ours || request.operation > Operation::fetch) {
    throw running_error("it asked for a chunk that this shard does not have");
  }
  const ChunkState& state = states_[chunk];
  if (request.epoch != epoch_ || worker.value >= readers_.size() || readers_[worker.value].peer == nullptr ||
      !state.scheduler.takes_part(worker) ||
      (request.clock != state.scheduler.clock(worker) && !is_repeat(request, state.scheduler.clock(worker))) ||
      state.requests[worker.value].stage != Request::Stage::none) {
    throw out_of_turn();
  }
  const bool is_sized = request.is_coded != 0
                            ? codec_ && pushes(request.operation)  // Decoding checks the rest.
                            : payload.bytes().size() == (request.used != 0 ? chunks_[chunk].bytes() : 0);
  if (!is_sized || reinterpret_cast<std::uintptr_t>(payload.bytes().data()) % alignof(float) != 0 ||
      (request.used != 0 && request.samples == 0) || request.samples > max_push_samples) {
    throw running_error("it sent a malformed chunk");
  }
  return chunk;
}

void ShardTable::on_request(Rank worker, const Header& header, Lease payload) {
  const auto request = header.as<ChunkRequest>();
  const auto chunk = checked_chunk(worker, request, payload);
  bytes_in_ += payload.bytes().size();
  if (request.is_coded != 0 && codec_->gradient(worker, chunk, request, payload.bytes()) == nullptr) {
    throw running_error("it sent a compressed chunk that is malformed");
  }
  Scheduler& scheduler = states_[chunk].scheduler;
  Request& slot = states_[chunk].requests[worker.value];
  const bool repeats = is_repeat(request, scheduler.clock(worker));
  slot = {.stage = Request::Stage::waiting,
          .message = request,
          .payload = std::move(payload),
          .applied = repeats || !pushes(request.operation),
          .refused = repeats && slot.was_refused != 0,
          .dropped = repeats && slot.was_dropped != 0,
          .was_refused = slot.was_refused,
          .was_dropped = slot.was_dropped};
  ++readers_[worker.value].unanswered;
  if (repeats) scheduler.on_repeat(worker, request.lowest_read);
  if (!slot.applied) take_push(chunk, worker);
  unsettle(chunk);
  settle();
}

const float* ShardTable::gradient_of(std::uint32_t chunk, Rank worker) {
  const Request& request = states_[chunk].requests[worker.value];
  if (request.message.is_coded == 0) return floats_of(request.payload);
  const float* gradient = codec_->gradient(worker, chunk, request.message, request.payload.bytes());
  if (gradient == nullptr) throw running_error("worker {} changed a push that it had lent", worker.value);
  return gradient;
}

void ShardTable::take_push(std::uint32_t chunk, Rank worker) {
  Request& request = states_[chunk].requests[worker.value];
  request.peak = partition_->updater().inspect(chunks_[chunk], gradient_of(chunk, worker), request.message.used);
  if (!std::isfinite(request.peak)) refuse(chunk, worker, "it holds NaN or infinity");
  // A refused push still ends its worker's clock, so that nobody waits for it.
  Scheduler& scheduler = states_[chunk].scheduler;
  scheduler.on_push(worker, request.message.lowest_read, scheduler.times_pushes() ? seconds(role_.age()) : 0);
}

void ShardTable::refuse(std::uint32_t chunk, Rank worker, std::string_view why) {
  Request& request = states_[chunk].requests[worker.value];
  request.refused = true;
  const Clock clock = request.message.clock;
  role_.events().record(EventLog::Refusal{role_.age(), index_, states_[chunk].id, worker, clock});
  if (std::exchange(readers_[worker.value].last_warned, clock) == clock) return;
  role_.log(Severity::warning, fmt::format("{} dropped a push to table '{}' from worker {} at clock {}: {}",
                                           role_.name(), spec_.name, worker.value, clock.value, why));
}

void ShardTable::on_rest(Rank worker) {
  if (readers_[worker.value].unanswered > 0) throw out_of_turn();
  release(worker);
}

void ShardTable::on_link_lost(Rank worker) {
  if (worker.value >= readers_.size()) return;
  Reader& reader = readers_[worker.value];
  reader.peer = nullptr;
  reader.due.clear();
  reader.unanswered = 0;
  for (ChunkState& state : states_) {
    state.scheduler.withdraw(worker);
    state.requests[worker.value].stage = Request::Stage::none;
    state.requests[worker.value].payload.drop();
  }
}

void ShardTable::on_departure(Rank worker) {
  std::erase(members_, worker);
  on_link_lost(worker);
  release(worker);
}

void ShardTable::on_progress() {
  if (role_.ending()) return;
  while (!blocked_.empty() && (backup_.peer() == nullptr || free_record() != nullptr)) {
    const auto chunk = blocked_.front();
    blocked_.pop_front();
    states_[chunk].is_blocked = false;
    unsettle(chunk);
    settle();
  }
  for (const Rank worker : members_) send_due(worker);
  settle();
}

// Nobody waits for the worker any more.
void ShardTable::release(Rank worker) {
  for (ChunkState& state : states_) state.scheduler.on_rest(worker);
  for (std::uint32_t chunk = 0; chunk < states_.size(); ++chunk) {
    unsettle(chunk);
    settle();
  }
}

void ShardTable::unsettle(std::uint32_t chunk) {
  if (!std::exchange(states_[chunk].unsettled, true)) unsettled_.push_back(chunk);
}

// An update can free reads, and a read can free updates; this goes on until nothing more may happen.
void ShardTable::settle() {
  try {
    while (!unsettled_.empty()) {
      const auto chunk = unsettled_.back();
      unsettled_.pop_back();
      settle(chunk);
    }
  } catch (const Error& error) {  // A plugin's, which is no worker's fault.
    role_.abort(running_error("{}: {}", role_.name(), error.what()));
  }
}

void ShardTable::settle(std::uint32_t chunk) {
  ChunkState& state = states_[chunk];
  state.unsettled = false;
  while (true) {
    Outgoing* record = is_logged(chunk) ? free_record() : nullptr;
    if (is_logged(chunk) && record == nullptr) {
      if (!std::exchange(state.is_blocked, true)) blocked_.push_back(chunk);
      break;
    }
    const auto ruling = state.scheduler.take_ruling();
    if (!ruling) break;
    captures_.before_update(chunk, ruling->pushes);
    carry_out(chunk, *ruling, record);
    captures_.after_update(chunk, ruling->pushes);
  }
  for (std::uint32_t rank = 0; rank < readers_.size(); ++rank) {
    Request& request = state.requests[rank];
    if (request.stage != Request::Stage::waiting || !request.applied) continue;
    const auto operation = request.message.operation;
    const bool reads = operation == Operation::push_pull || operation == Operation::pull;
    if (reads && state.scheduler.judge_read(Rank{rank}) == Verdict::hold) {
      request.payload.drop();  // Otherwise the credit waits, to ride on the reply.
      continue;
    }
    request.stage = Request::Stage::due;
    readers_[rank].due.push_back(chunk);
    send_due(Rank{rank});
  }
}

bool ShardTable::lacks_a_sum(const ChunkState& state, const Ruling& ruling) {
  return std::ranges::any_of(ruling.pushes, [&](Rank worker) {
    const ChunkRequest& push = state.requests[worker.value].message;
    return push.is_carried != 0 && (!std::ranges::binary_search(ruling.pushes, Rank{push.carrier}) ||
                                    state.requests[push.carrier].message.is_sum == 0);
  });
}

void ShardTable::carry_out(std::uint32_t chunk, const Ruling& ruling, Outgoing* record) {
  ChunkState& state = states_[chunk];
  Occasion occasion{std::max<std::size_t>(members_.size(), 1), ruling.count, ruling.weight};
  const bool drops = ruling.action == Ruling::Action::drop || lacks_a_sum(state, ruling);
  parts_.clear();
  for (const Rank worker : ruling.pushes) {
    Request& request = state.requests[worker.value];
    const ChunkRequest& push = request.message;
    state.samples += push.samples;
    state.cut_due |= push.calls_cut != 0;
    request.applied = true;
    request.dropped = drops;
    if (request.refused || request.dropped || push.is_carried != 0) continue;
    const float* gradient = gradient_of(chunk, worker);
    Contribution part{worker, gradient, push.used, push.samples, push.position, request.peak};
    occasion.weight *= corrector_->correct(chunk, part, store_->weights(chunk), ruling.staleness);
    if (part.gradient != gradient) part.peak = partition_->updater().inspect(chunks_[chunk], part.gradient, part.used);
    const bool is_merged = ruling.action == Ruling::Action::gather || ruling.count > ruling.pushes.size();
    if (is_merged && !partition_->updater().fits_alone(chunk, part, occasion)) {
      refuse(chunk, worker, "its result would overflow");  // Later, nobody could tell whose fault that was.
    } else {
      parts_.push_back(part);
    }
  }
  // Who carries a sum depends on how the table is cut, and that must change no bit.
  std::ranges::sort(parts_, {}, [&](const Contribution& part) {
    const ChunkRequest& push = state.requests[part.worker.value].message;
    return push.is_sum != 0 ? push.carrier : part.worker.value;
  });
  std::span<const Contribution> decided = parts_;
  Contribution staged;
  if (record != nullptr && !parts_.empty()) decided = {&(staged = stage(chunk, *record)), 1};
  if (!execute(chunk, ruling.action, decided, occasion)) {
    for (const auto& part : parts_) refuse(chunk, part.worker, "its result would overflow");
  }
  for (const Rank worker : ruling.pushes) {
    Request& request = state.requests[worker.value];
    request.was_refused = request.refused ? 1 : 0;
    request.was_dropped = request.dropped ? 1 : 0;
  }
  if (record != nullptr) send_record(chunk, ruling, decided, occasion, *record);
}

bool ShardTable::looks_ahead(std::uint32_t chunk, Rank worker) const {
  return look_ahead_ && states_[chunk].requests[worker.value].message.skips_look_ahead == 0;
}

bool ShardTable::execute(std::uint32_t chunk, Ruling::Action action, std::span<const Contribution> parts,
                         Occasion occasion) {
  if (action == Ruling::Action::gather && !parts.empty()) partition_->updater().gather(chunk, parts.front());
  if (action != Ruling::Action::apply) return true;
  const auto began = role_.span_start();
  partition_->preserve(chunk);
  if (codec_) codec_->before_round(chunk);
  if (is_primary_ && (parts.empty() ? look_ahead_ != nullptr : looks_ahead(chunk, parts.front().worker)))
    occasion.trend = look_ahead_->trend(chunk, occasion.members, std::max<std::size_t>(occasion.pushes, 1));
  const bool is_applied = partition_->updater().apply(chunk, parts, occasion);
  std::uint64_t used = 0;
  for (const auto& part : parts) used |= part.used;
  if (codec_ && is_applied) codec_->after_round(chunk, used, partition_->pull_residual(chunk));
  if (is_primary_) role_.record_span(began, index_, states_[chunk].id);
  return is_applied;
}

}  // namespace paceline

#include "runtime/wire/control.hpp"

#include <algorithm>

#include "runtime/wire/archive.hpp"
#include "runtime/wire/chunk_message.hpp"

namespace paceline {
namespace wire {

// clang-format off
template <class Tag, class N> void fields(auto& io, Id<Tag, N>& v) { io(v.value); }
void fields(auto& io, RemoteSpan& v)  { io(v.region, v.key, v.base, v.offset, v.bytes); }
void fields(auto& io, Sgd& v)         { io(v.lr, v.momentum, v.weight_decay, v.nesterov); }
void fields(auto& io, Adam& v)        { io(v.lr, v.beta1, v.beta2, v.eps, v.weight_decay); }
void fields(auto& io, AdamW& v)       { io(v.lr, v.beta1, v.beta2, v.eps, v.weight_decay); }
void fields(auto& io, AdaGrad& v)     { io(v.lr, v.lr_decay, v.weight_decay, v.initial_accumulator_value, v.eps); }
void fields(auto& io, Schedule& v)    { io(v.kind, v.warmup_samples, v.total_samples, v.step_samples, v.gamma, v.momentum_warmup_updates); }
void fields(auto& io, Quorum& v)      { io(v.pushes, v.distinct, v.drops_late); }
void fields(wire::Writer& io, const Plugin& v) { io(std::string(v.file_name()), std::string(v.settings())); }
void fields(wire::Reader& io, Plugin& v) {
  std::string file_name;
  std::string settings;
  io(file_name, settings);
  v = Plugin(file_name, settings);
}
void fields(auto& io, Consistency& v) {
  io(v.in_rounds, v.staleness, v.push_scale, v.on_ring, v.stretch, v.quorum, v.correction, v.correction_strength,
     v.plugin, v.compression.codec, v.compression.share, v.look_ahead);
}
void fields(auto& io, Plan& v)        { io(v.rule, v.consistency, v.schedule); }
void fields(auto& io, Replan& v)      { io(v.table, v.plan, v.since); }
void fields(auto& io, TensorShape& v) { io(v.name, v.shape, v.depth, v.is_exact); }
void fields(auto& io, Initialiser& v) { io(v.kind, v.mean, v.spread, v.seed); }
void fields(auto& io, RowShape& v)    { io(v.width, v.holds_integers, v.initial, v.shard_bytes); }
void fields(auto& io, TableSpec& v)   { io(v.name, v.tensors, v.plan, v.chunk_bytes, v.window, v.rows); }
void fields(auto& io, Hello& v)       { io(v.kind, v.rank, v.job, v.address, v.threads, v.epoch, v.host, v.pid); }
void fields(auto& io, ViewSeen& v)    { io(v.epoch); }
void fields(auto& io, CopyStatus& v)    { io(v.has_rule_state, v.clock, v.chunks, v.writer, v.samples); }
void fields(auto& io, TimeCheck& v)   { io(v.asked_us, v.answer_us); }
void fields(auto& io, ShardLost& v)     { io(v.shard); }
void fields(auto& io, LinkSpeed& v)   { io(v.bytes_per_second, v.round_trip_seconds); }
void fields(auto& io, Rest& v)        { io(v.epoch); }
void fields(auto& io, Attach& v)      { io(v.table, v.weights); }
void fields(auto& io, Abort& v)       { io(v.cause, v.kind); }
void fields(auto& io, Halt& v)        { io(v.epoch, v.for_good, v.operations); }
void fields(auto& io, Eviction& v)    { io(v.rank, v.cause, v.epoch, v.also_silent); }
void fields(auto& io, Welcome& v)     { io(v.rank, v.tables); }
void fields(auto& io, ProgressReport& v)       { io(v.activity, v.seconds, v.clock, v.samples, v.wait_fraction); }
void fields(auto& io, Status& v)      { io(v.job, v.processes, v.absent, v.lost); }
void fields(auto& io, RendezvousEntry& v)    { io(v.task, v.tasks, v.text); }
void fields(auto& io, RendezvousResult& v)        { io(v.texts, v.reached_at); }
void fields(auto& io, Status::Process& v) { io(v.kind, v.rank, v.host, v.pid, v.address, v.progress, v.has_left); }
void fields(auto& io, Arrival& v) {
  io(v.epoch, v.clocks, v.new_table, v.loads, v.state, v.copies_out, v.link_speed, v.address, v.mends, v.standing,
     v.loaded_clocks, v.replan);
}
void fields(auto& io, View& v) {
  io(v.epoch, v.workers, v.members, v.shards, v.clocks, v.new_table, v.loader, v.states, v.copies_out,
     v.shard_threads, v.task, v.addresses, v.lost, v.mending, v.cut_due, v.furthest, v.replans, v.replanned,
     v.rebuilding);
}
// clang-format on

}  // namespace wire

namespace {

template <class Value>
std::string written(const Value& value) {
  wire::Writer writer;
  writer(value);
  return std::move(writer.bytes);
}

void validate(const View& view) {
  const auto is_a_rank = [&](Rank rank) { return rank.value < view.workers; };
  if (view.workers > max_workers || view.task > Task::resume || !std::ranges::all_of(view.members, is_a_rank) ||
      view.shard_threads == 0 || view.shards.size() > std::size_t{max_shards} * max_shard_threads ||
      view.clocks.size() > max_tables) {
    throw running_error("it sent an impossible view");
  }
  const auto require_possible = [&](const Plan& plan, std::size_t table) {
    validate(plan);
    if (table >= view.clocks.size() || (view.shards.empty() && !plan.consistency.on_ring)) {
      throw running_error("it sent an impossible view");
    }
  };
  for (const Replan& replan : view.replans) require_possible(replan.plan, replan.table);
  if (!view.new_table) return;
  validate(*view.new_table);
  require_possible(view.new_table->plan, 0);
}

}  // namespace

std::string_view to_string(RoleKind kind) {
  if (kind == RoleKind::worker) return "worker";
  if (kind == RoleKind::client) return "client";
  return kind == RoleKind::shard ? "shard" : "coordinator";
}

std::string encode(const Control& message) { return written(message); }
std::string encode(const TableSpec& spec) { return written(spec); }

Control decode_control(std::string_view bytes) {
  Control message;
  wire::Reader reader(bytes);
  reader(message);
  reader.finish();
  if (const auto* view = std::get_if<View>(&message)) validate(*view);
  const auto* arrival = std::get_if<Arrival>(&message);
  if (arrival != nullptr && arrival->new_table) validate(*arrival->new_table);
  if (arrival != nullptr && arrival->replan) {
    validate(arrival->replan->plan);
    if (arrival->replan->table >= arrival->clocks.size()) throw running_error("it has no such table");
  }
  if (const auto* welcome = std::get_if<Welcome>(&message)) {
    for (const TableSpec& table : welcome->tables) validate(table);
  }
  const auto* hello = std::get_if<Hello>(&message);
  if (hello != nullptr && (hello->kind == RoleKind::coordinator || hello->kind > RoleKind::client)) {
    throw running_error("it is of no kind that can join");
  }
  return message;
}

}  // namespace paceline

#include "runtime/client/reduction.hpp"

#include <algorithm>
#include <cmath>

#include "runtime/client/worker_role.hpp"

namespace paceline {
namespace {

float* floats_of(LocalSpan span) { return reinterpret_cast<float*>(span.data); }

}  // namespace

Partial partial_of(const RingMessage& message, const Lease& lease) {
  // It is only ever read.
  return {{const_cast<std::byte*>(lease.bytes().data()), lease.bytes().size()},
          message.used,
          message.samples,
          message.counted,
          message.cut_due != 0};
}

Reduction::Reduction(WorkerTable& table, std::uint32_t owner)
    : table_(table), chunks_(table.layout().chunks), owner_(owner) {
  std::map<std::uint32_t, std::uint32_t> counts;
  for (const Chunk& chunk : chunks_) places_.push_back(counts[chunk.owner]++);
}

void Reduction::begin() {
  if (!moves_nothing()) operation_ = table_.role().neighbours().begin_operation(table_.index());
}

Partial Reduction::own_part(std::uint32_t chunk, std::uint64_t used, bool& refused) {
  const ChunkRequest& request = table_.request();
  const LocalSpan gradient = table_.chunk_gradient(chunk);
  // Tested before it is mixed with the others', which it would spoil.
  refused = !std::isfinite(updater().inspect(chunks_[chunk], floats_of(gradient), used));
  if (!refused) return {gradient, used, request.samples, request.samples, request.calls_cut != 0};
  report_refusal(chunk, true, "it holds NaN or infinity");
  return {gradient, 0, 0, request.samples, request.calls_cut != 0};
}

Partial Reduction::combine(std::uint32_t chunk, const Partial& first, const Partial& second, LocalSpan to) const {
  const Partial result{to, first.used | second.used, first.samples + second.samples, first.counted + second.counted,
                       first.cut_due || second.cut_due};
  merge(chunks_[chunk], table_.spec().plan.rule, {{}, floats_of(first.values), first.used, first.samples},
        {{}, floats_of(second.values), second.used, second.samples}, floats_of(to));
  return result;
}

Partial Reduction::sum(std::uint32_t chunk, const Partial& first, const Partial& second, LocalSpan to) const {
  const std::array parts{Contribution{{}, floats_of(first.values), first.used, first.samples},
                         Contribution{{}, floats_of(second.values), second.used, second.samples}};
  const Contribution all = updater().sum(places_[chunk], parts, floats_of(to));
  return {to, all.used, all.samples, first.counted + second.counted, first.cut_due || second.cut_due};
}

bool Reduction::conclude(std::uint32_t chunk, std::span<const Partial> parts, Occasion occasion) {
  const ChunkRequest& request = table_.request();
  const bool is_ours = chunks_[chunk].owner == owner_;
  DensePartition& partition = is_ours ? *table_.dense_partition() : *table_.backup();
  if (!pushes(request.operation)) return true;
  std::array<Contribution, 2> contributions;
  bool finite = true;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const float* values = floats_of(parts[i].values);
    const float peak = updater().inspect(chunks_[chunk], values, parts[i].used);
    finite = finite && std::isfinite(peak);
    contributions.at(i) = {{}, values, parts[i].used, parts[i].samples, request.position, peak};
  }
  partition.preserve(places_[chunk]);
  if (finite && partition.updater().apply(places_[chunk], std::span(contributions).first(parts.size()), occasion))
    return true;
  if (is_ours) report_refusal(chunk, table_.gossips(), "its result would overflow");
  return false;
}

void Reduction::chunk_done(std::uint32_t chunk, std::uint64_t counted, bool refused, bool cut_due) {
  const ChunkRequest& request = table_.request();
  table_.chunk_done(chunk,
                    {counted + (request.operation == Operation::fetch ? 0 : request.position), 0, refused, cut_due});
}

void Reduction::report_refusal(std::uint32_t chunk, bool of_own_push, std::string_view why) {
  WorkerRole& role = table_.role();
  const Rank rank{role.options().rank};
  role.events().record(EventLog::Refusal{role.age(), table_.index(), ChunkId{chunk}, rank, table_.clock()});
  if (std::exchange(last_warned_, table_.clock()) == table_.clock()) return;
  const auto& name = table_.spec().name;
  const auto clock = table_.clock().value;
  role.log(Severity::warning,
           of_own_push
               ? fmt::format("dropped a push to table '{}' from {} at clock {}: {}", name, role.name(), clock, why)
               : fmt::format("dropped a round of table '{}' at clock {}: {}", name, clock, why));
}

RingMessage Reduction::message(std::uint32_t chunk, const Partial& partial) const {
  return {.epoch = table_.request().epoch,
          .chunk = ChunkId{chunk},
          .cut_due = partial.cut_due ? std::uint16_t{1} : std::uint16_t{0},
          .operation = operation_,
          .used = partial.used,
          .samples = partial.samples,
          .counted = partial.counted};
}

RingMessage Reduction::checked(const Header& header, const Lease& lease) const {
  const auto message = header.as<RingMessage>();
  if (message.chunk.value >= chunks_.size() || message.phase > RingMessage::Phase::receipt ||
      (message.operation != operation_ + 1 && (!is_current(message) || message.epoch != table_.request().epoch))) {
    throw out_of_turn();
  }
  const bool is_sum = message.phase <= RingMessage::Phase::update;
  const bool has_payload = is_sum ? message.used != 0 : message.phase == RingMessage::Phase::result;
  if (lease.bytes().size() != (has_payload ? chunks_[message.chunk.value].bytes() : 0) ||
      reinterpret_cast<std::uintptr_t>(lease.bytes().data()) % alignof(float) != 0 ||
      (is_sum && message.used != 0 && message.samples == 0) || message.samples > max_push_samples * max_workers) {
    throw running_error("it sent a malformed chunk");
  }
  return message;
}

}  // namespace paceline

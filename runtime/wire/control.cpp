#include "runtime/wire/control.hpp"

#include <algorithm>

#include "runtime/wire/archive.hpp"
#include "runtime/wire/chunk_message.hpp"

namespace paceline {
namespace {

constexpr std::size_t max_partitions = std::size_t{max_shards} * max_shard_threads;

void validate(const View& view) {
  const auto is_a_rank = [&](Rank rank) { return rank.value < view.workers; };
  if (view.workers > max_workers || view.task > Task::resume || !std::ranges::all_of(view.members, is_a_rank) ||
      view.partitions.count > max_partitions || view.clocks.size() > max_tables) {
    throw running_error("it sent an impossible view");
  }
  const auto require_possible = [&](const Plan& plan, std::size_t table) {
    validate(plan);
    if (table >= view.clocks.size() || (view.partitions.count == 0 && !plan.consistency.on_ring)) {
      throw running_error("it sent an impossible view");
    }
  };
  for (const Replan& replan : view.replans) require_possible(replan.plan, replan.table);
  if (!view.new_table) return;
  validate(*view.new_table);
  require_possible(view.new_table->plan, 0);
}

void validate(const Placement& placement) {
  const auto is_possible = [&](const auto& entry) {
    const Placement::Copies& copies = entry.second;
    return copies.range.contains(entry.first) && copies.range.count <= max_partitions &&
           placement.shards.contains(copies.primary) &&
           placement.shards.contains(copies.backup.value_or(copies.primary));
  };
  if (placement.shard_threads == 0 || !std::ranges::all_of(placement.partitions, is_possible))
    throw running_error("it sent an impossible placement");
}

void validate(const Record& record) {
  if (const auto* view = std::get_if<View>(&record.body)) validate(*view);
  const auto* begin = std::get_if<Record::Begin>(&record.body);
  if (begin == nullptr) return;
  validate(begin->view);
  for (const TableSpec& table : begin->tables) validate(table);
}

}  // namespace

std::string_view to_string(RoleKind kind) {
  if (kind == RoleKind::worker) return "worker";
  if (kind == RoleKind::rank) return "rank";
  if (kind == RoleKind::client) return "client";
  if (kind == RoleKind::pod) return "pod";
  return kind == RoleKind::shard ? "shard" : "coordinator";
}

std::string encode(const Control& message) { return wire::bytes_of(message); }
std::string encode(const TableSpec& spec) { return wire::bytes_of(spec); }

Control decode_control(std::string_view bytes) {
  auto message = wire::value_in<Control>(bytes);
  if (const auto* view = std::get_if<View>(&message)) validate(*view);
  if (const auto* placement = std::get_if<Placement>(&message)) validate(*placement);
  if (const auto* record = std::get_if<Record>(&message)) validate(*record);
  if (const auto* directory = std::get_if<Directory>(&message)) {
    validate(directory->placement);
    if (directory->wanted) validate(*directory->wanted);
  }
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

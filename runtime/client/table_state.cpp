#include "runtime/client/table_state.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include <fmt/ranges.h>

#include "kernels/update.hpp"
#include "runtime/client/worker_role.hpp"

namespace paceline {
namespace {

// A copy of gigabytes takes seconds, and the loop must answer heartbeats meanwhile.
constexpr std::size_t floats_per_breath = std::size_t{4} << 20;

// Stands for a slot of each worker that are all the same.
constexpr const char* everyones_slot = "*";

constexpr const char* pull_residual_slot = "pull_residual";
constexpr std::string_view residual_slot = "residual/";

struct StoredSlot : Slot {
  std::uint32_t array = 0;
};

// Those of the rule and of the codec, but for the ranks that are gone.
std::vector<StoredSlot> slots_of(const WorkerTable& table) {
  const View& view = table.role().view();
  const Plan& plan = table.spec().plan;
  std::vector<StoredSlot> slots;
  auto array = first_slot_array;
  for (const Slot& slot : state_slots(plan, view.workers)) {
    if (!slot.worker || std::ranges::binary_search(view.members, Rank{*slot.worker})) slots.push_back({slot, array});
    ++array;
  }
  if (!is_compressed(plan)) return slots;
  if (plan.consistency.in_rounds) slots.push_back({{pull_residual_slot}, pull_residual_array});
  for (const Rank rank : view.members) {
    slots.push_back({{fmt::format("{}{}", residual_slot, rank.value)}, first_residual_array + rank.value});
  }
  return slots;
}

awaitable<void> copy_out(Role& role, std::span<const float> from, std::vector<float>& to) {
  to.clear();
  to.reserve(from.size());
  prefer_huge_pages(std::as_writable_bytes(std::span(to.data(), to.capacity())));
  while (true) {
    const auto piece = from.subspan(to.size(), std::min(floats_per_breath, from.size() - to.size()));
    to.insert(to.end(), piece.begin(), piece.end());
    if (to.size() == from.size()) co_return;
    co_await role.breathe();
  }
}

// If `from` is empty, it fills in `otherwise`.
awaitable<void> copy_in(Role& role, std::span<const float> from, float otherwise, std::span<float> to) {
  for (std::size_t at = 0; at < to.size(); at += floats_per_breath) {
    if (at > 0) co_await role.breathe();
    const auto count = std::min(floats_per_breath, to.size() - at);
    if (from.empty()) std::ranges::fill(to.subspan(at, count), otherwise);
    if (!from.empty()) std::ranges::copy(from.subspan(at, count), to.subspan(at).begin());
  }
}

template <class State>
auto& tensor_at(const WorkerTable& table, State& state, std::uint32_t place) {
  return state.tensors.at(table.spec().tensors[place].name);
}

awaitable<void> place_slot(WorkerTable& table, const TableState& state, const StoredSlot& slot) {
  for (std::uint32_t place = 0; place < state.tensors.size(); ++place) {
    const auto& slots = tensor_at(table, state, place).slots;
    std::span<const float> values;
    const bool is_momentum = !slot.holds_squares && slot.array < pull_residual_array;
    const auto found = slots.find(slots.contains(everyones_slot) && is_momentum ? everyones_slot : slot.name);
    if (found != slots.end()) values = found->second;
    co_await copy_in(table.role(), values, slot.initial, table.weights(place));
  }
}

awaitable<void> fetch_rule_state(WorkerTable& table, TableState& state, TableState* spare) {
  co_await table.move_array(Operation::fetch, steps_array);
  for (std::uint32_t place = 0; place < state.tensors.size(); ++place) {
    const auto values = table.weights(place);
    tensor_at(table, state, place).steps = values.empty() ? 0 : std::bit_cast<std::uint32_t>(values.front());
  }
  for (const StoredSlot& slot : slots_of(table)) {
    co_await table.move_array(Operation::fetch, slot.array);
    for (std::uint32_t place = 0; place < state.tensors.size(); ++place) {
      auto& values = tensor_at(table, state, place).slots[slot.name];
      if (spare != nullptr) values.swap(spare->tensors[table.spec().tensors[place].name].slots[slot.name]);
      co_await copy_out(table.role(), table.weights(place), values);
    }
  }
}

}  // namespace

// On a ring the weights are always there, and this moves nothing.
awaitable<void> fetch_weights(WorkerTable& table) { return table.move_array(Operation::fetch, weights_array); }

awaitable<void> place_weights(WorkerTable& table, const TableState& state) {
  for (std::uint32_t place = 0; place < state.tensors.size(); ++place) {
    co_await copy_in(table.role(), tensor_at(table, state, place).weights, 0, table.weights(place));
  }
}

void drop_rule_state(TableState& state) {
  for (auto& [name, tensor] : state.tensors) tensor = {std::move(tensor.shape), std::move(tensor.weights)};
}

awaitable<TableState> copy_weights(WorkerTable& table, TableState* spare) {
  TableState state{.clock = table.clock().value, .samples = table.samples()};
  const auto& tensors = table.spec().tensors;
  for (std::uint32_t place = 0; place < tensors.size(); ++place) {
    TensorState& tensor = state.tensors[tensors[place].name];
    tensor.shape = tensors[place].shape;
    if (spare != nullptr) tensor.weights.swap(spare->tensors[tensors[place].name].weights);
    co_await copy_out(table.role(), table.weights(place), tensor.weights);
  }
  co_return state;
}

awaitable<TableState> fetch_state(WorkerTable& table, TableState* spare) {
  co_await fetch_weights(table);
  TableState state = co_await copy_weights(table, spare);
  bool broken = false;
  try {
    co_await fetch_rule_state(table, state, spare);
  } catch (const RingBroken&) {
    broken = true;
  }
  if (broken) {  // Puts may still be landing in the weights' memory, so this copy must serve the next ring.
    drop_rule_state(state);
    table.role().keep(table.index(), std::move(state));
    throw RingBroken();
  }
  co_await place_weights(table, state);
  co_return state;
}

bool has_same_rule(const Plan& one, const Plan& other) {
  return encode(TableSpec{.plan = {one.rule}}) == encode(TableSpec{.plan = {other.rule}});
}

void carry_over(TableState& state, const Plan& from, const Plan& to) {
  for (auto& [name, tensor] : state.tensors) {
    // The workers have their own residuals still.
    std::erase_if(tensor.slots, [](const auto& slot) { return slot.first.starts_with(residual_slot); });
    auto pull_residual = tensor.slots.extract(pull_residual_slot);
    if (pull_residual && !std::holds_alternative<Mean>(from.rule)) {
      std::ranges::transform(tensor.weights, pull_residual.mapped(), tensor.weights.begin(), std::plus());
    }
    if (tensor.slots.empty() || has_slot_per_worker(from) == has_slot_per_worker(to)) continue;
    auto squares = tensor.slots.extract("exp_avg_sq");
    std::vector<kernels::Term> terms;
    terms.reserve(tensor.slots.size());
    for (const auto& slot : tensor.slots)
      terms.push_back({slot.second.data(), 1 / static_cast<float>(tensor.slots.size())});
    std::vector<float> mean(tensor.weights.size());
    kernels::update(kernels::SumStep{}, {terms, mean.data(), mean.data(), {}, mean.size()});
    tensor.slots.clear();
    tensor.slots[everyones_slot] = std::move(mean);
    tensor.slots.insert(std::move(squares));
  }
  if (!has_same_rule(from, to)) drop_rule_state(state);
}

awaitable<void> deposit_residual(WorkerTable& table) { return table.move_array(Operation::store, own_residual_array); }
awaitable<void> fetch_residual(WorkerTable& table) { return table.move_array(Operation::fetch, own_residual_array); }

void require_values(std::span<const float> values, std::size_t count, const std::string& what) {
  if (values.size() != count)
    throw input_error("{} has {} values where its shape needs {}", what, values.size(), count);
  if (!std::isfinite(kernels::peak(values))) throw input_error("{} holds NaN or infinity", what);
}

void require_fit(const WorkerTable& table, const TableState& state) {
  const TableSpec& spec = table.spec();
  const auto slots = slots_of(table);
  for (const auto& tensor : spec.tensors) {
    const auto what = fmt::format("tensor '{}' of table '{}' in the snapshot", tensor.name, spec.name);
    const auto found = state.tensors.find(tensor.name);
    if (found == state.tensors.end()) throw input_error("{} is missing", what);
    if (found->second.shape != tensor.shape) {
      throw input_error("{} has shape [{}], not [{}]", what, fmt::join(found->second.shape, ", "),
                        fmt::join(tensor.shape, ", "));
    }
    require_values(found->second.weights, tensor.count(), what);
    for (const Slot& slot : slots) {
      const auto values = found->second.slots.find(slot.name);
      if (values == found->second.slots.end()) continue;
      require_values(values->second, tensor.count(), fmt::format("slot '{}' of {}", slot.name, what));
      if (slot.holds_squares && std::ranges::any_of(values->second, [](float value) { return value < 0; })) {
        throw input_error("slot '{}' of {} holds a negative number", slot.name, what);
      }
    }
  }
  if (state.tensors.size() != spec.tensors.size()) {
    throw input_error("the snapshot has {} tensors for table '{}', which has {}", state.tensors.size(), spec.name,
                      spec.tensors.size());
  }
}

// The weights go last, since on a ring they stay where they land.
awaitable<void> store_state(WorkerTable& table, const TableState* state) {
  table.set_samples(state != nullptr ? state->samples : 0);  // The others learn it, even if it is lower than theirs.
  if (state == nullptr && !table.on_ring()) co_return;
  for (const StoredSlot& slot : slots_of(table)) {
    if (state != nullptr) co_await place_slot(table, *state, slot);
    co_await table.move_array(Operation::store, slot.array);
  }
  for (std::uint32_t place = 0; state != nullptr && place < state->tensors.size(); ++place) {
    const auto steps = std::bit_cast<float>(tensor_at(table, *state, place).steps);
    co_await copy_in(table.role(), std::span<const float>(), steps, table.weights(place));
  }
  co_await table.move_array(Operation::store, steps_array);
  co_await store_weights(table, state);
}

awaitable<void> store_weights(WorkerTable& table, const TableState* state) {
  if (state == nullptr && !table.on_ring()) co_return;
  if (state != nullptr) co_await place_weights(table, *state);
  co_await table.move_array(Operation::store, weights_array);
}

awaitable<void> store_initial(WorkerTable& table, const std::vector<TensorSpec>* tensors) {
  if (tensors == nullptr && !table.on_ring()) co_return;
  for (std::size_t tensor = 0; tensors != nullptr && tensor < tensors->size(); ++tensor) {
    co_await copy_in(table.role(), (*tensors)[tensor].initial, 0, table.weights(table.place_of(tensor)));
  }
  co_await table.move_array(Operation::store, weights_array);
}

}  // namespace paceline

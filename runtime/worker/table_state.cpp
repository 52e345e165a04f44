#include "runtime/worker/table_state.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include <fmt/format.h>

#include "kernels/update.hpp"
#include "runtime/worker/worker_role.hpp"

namespace paceline {
namespace {

awaitable<StepResult> move_array(WorkerTable& table, Operation operation, std::size_t array) {
  table.begin(operation, 0, static_cast<std::uint32_t>(array));
  return table.finish();
}

std::vector<Slot> slots_of(const WorkerTable& table) { return state_slots(table.spec().plan, table.role().workers()); }

// Calls `visit(tensor's state, its part of the weights' memory)` for every tensor.
template <class State, class Visit>
void for_each_tensor(WorkerTable& table, State& state, Visit visit) {
  const auto& tensors = table.spec().tensors;
  for (std::uint32_t place = 0; place < tensors.size(); ++place) {
    visit(state.tensors.at(tensors[place].name), table.weights(place));
  }
}

void place_weights(WorkerTable& table, const TableState& state) {
  for_each_tensor(table, state,
                  [](const TensorState& tensor, auto to) { std::ranges::copy(tensor.weights, to.begin()); });
}

void place_slot(WorkerTable& table, const TableState& state, const Slot& slot) {
  for_each_tensor(table, state, [&](const TensorState& tensor, auto to) {
    const auto found = tensor.slots.find(slot.name);
    if (found == tensor.slots.end()) {
      std::ranges::fill(to, slot.initial);
    } else {
      std::ranges::copy(found->second, to.begin());
    }
  });
}

}  // namespace

// On a ring the weights are always there, and this moves nothing.
awaitable<void> fetch_weights(WorkerTable& table) { co_await move_array(table, Operation::fetch, weights_array); }

awaitable<TableState> fetch_state(WorkerTable& table) {
  TableState state;
  for (const auto& tensor : table.spec().tensors) state.tensors[tensor.name].shape = tensor.shape;

  co_await fetch_weights(table);
  for_each_tensor(table, state,
                  [](TensorState& tensor, auto values) { tensor.weights = {values.begin(), values.end()}; });
  co_await move_array(table, Operation::fetch, steps_array);
  for_each_tensor(table, state, [](TensorState& tensor, auto values) {
    tensor.steps = values.empty() ? 0 : std::bit_cast<std::uint32_t>(values.front());
  });
  const auto slots = slots_of(table);
  for (std::size_t slot = 0; slot < slots.size(); ++slot) {
    co_await move_array(table, Operation::fetch, first_slot_array + slot);
    for_each_tensor(table, state, [&](TensorState& tensor, auto values) {
      tensor.slots[slots[slot].name] = {values.begin(), values.end()};
    });
  }
  place_weights(table, state);
  state.clock = table.clock().value;
  state.samples = table.samples();
  co_return state;
}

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
  const auto slots = slots_of(table);
  for (std::size_t slot = 0; slot < slots.size(); ++slot) {
    if (state != nullptr) place_slot(table, *state, slots[slot]);
    co_await move_array(table, Operation::store, first_slot_array + slot);
  }
  if (state != nullptr) {
    for_each_tensor(table, *state, [](const TensorState& tensor, auto to) {
      std::ranges::fill(to, std::bit_cast<float>(tensor.steps));
    });
  }
  co_await move_array(table, Operation::store, steps_array);
  if (state != nullptr) place_weights(table, *state);
  co_await move_array(table, Operation::store, weights_array);
}

}  // namespace paceline

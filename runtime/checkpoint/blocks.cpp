#include "runtime/checkpoint/blocks.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>

#include <fmt/ranges.h>

#include "kernels/update.hpp"
#include "runtime/partition/row_format.hpp"

namespace paceline {
namespace {

// Calls `visit(array of to, that of from, values in a row)` for each array that `from` has.
void for_each_array(SparseState& to, const SparseState& from, const auto& visit) {
  for (const auto& [name, values] : from.slots) visit(to.slots[name], values, from.width);
  visit(to.floats, from.floats, from.width);
  visit(to.integers, from.integers, from.width);
  visit(to.steps, from.steps, 1);
  visit(to.ages, from.ages, 1);
  visit(to.keys, from.keys, 1);
}

// The places of `keys` in the order of those. Of a key that comes twice, the later counts.
std::vector<std::size_t> rising_order(const std::vector<RowKey>& keys) {
  std::vector<std::pair<RowKey, std::size_t>> order(keys.size());
  for (std::size_t place = 0; place < order.size(); ++place) order[place] = {keys[place], place};
  std::ranges::sort(order);
  std::vector<std::size_t> places;
  for (std::size_t at = 0; at < order.size(); ++at) {
    if (at + 1 == order.size() || order[at + 1].first != order[at].first) places.push_back(order[at].second);
  }
  return places;
}

template <class Array>
void keep_places(Array& array, std::size_t width, std::span<const std::size_t> places) {
  Array kept(array.empty() ? 0 : places.size() * width);
  for (std::size_t at = 0; at * width < kept.size(); ++at)
    std::copy_n(&array[places[at] * width], width, &kept[at * width]);
  array = std::move(kept);
}

void for_each_array(PushCounts& to, const PushCounts& from, const auto& visit) {
  visit(to.keys, from.keys, 1);
  visit(to.pushes, from.pushes, 1);
  visit(to.ages, from.ages, 1);
}

std::string name_of(const std::string& table, const std::string& tensor, const std::string& slot) {
  return fmt::format("{}tensor '{}' of table '{}' in the snapshot", slot.empty() ? "" : "slot '" + slot + "' of ",
                     tensor, table);
}

void require_count(std::size_t values, std::size_t count, const std::string& what) {
  if (values != count) throw input_error("{} has {} values where its shape needs {}", what, values, count);
}

void require_shapes(const TableSpec& spec, const TableState& state) {
  for (const auto& tensor : spec.tensors) {
    const auto what = name_of(spec.name, tensor.name, "");
    const auto found = state.tensors.find(tensor.name);
    if (found == state.tensors.end()) throw input_error("{} is missing", what);
    if (found->second.shape == tensor.shape) continue;
    throw input_error("{} has shape [{}], not [{}]", what, fmt::join(found->second.shape, ", "),
                      fmt::join(tensor.shape, ", "));
  }
  if (state.tensors.size() == spec.tensors.size()) return;
  throw input_error("the snapshot has {} tensors for table '{}', which has {}", state.tensors.size(), spec.name,
                    spec.tensors.size());
}

}  // namespace

void keep_rows(SparseState& rows, std::span<const std::size_t> places) {
  for_each_array(rows, rows,
                 [&](auto& array, const auto& /*same*/, std::size_t width) { keep_places(array, width, places); });
}

void BlockList::add(DenseBlock start, std::span<const float> values, std::size_t count) {
  constexpr std::size_t most = block_bytes / sizeof(float);
  for (; start.offset < count || start.offset == 0; start.offset += most) {
    pieces_.emplace_back([start, values, size = std::min<std::size_t>(most, count - start.offset)] {
      DenseBlock block = start;
      values.empty() ? block.values.resize(size)
                     : block.values.assign(&values[start.offset], &values[start.offset] + size);
      return block;
    });
  }
}

void BlockList::add(const std::string& table, const SparseState& rows) {
  require_whole_rows(rows, fmt::format("table '{}' in the snapshot", table));
  if (std::ranges::adjacent_find(rows.keys, std::greater_equal()) != rows.keys.end()) {
    throw input_error("the keys of table '{}' in the snapshot do not rise", table);
  }
  const std::size_t most = 1 + block_bytes / (sizeof(RowKey) + (1 + rows.slots.size()) * rows.width * sizeof(float));
  const auto add_piece = [&](std::size_t first, std::size_t end, auto part_of) {
    pieces_.emplace_back([table, &rows, first, end, part_of] {
      RowBlock block{table, {.width = rows.width}};
      for_each_array(part_of(block.rows), part_of(rows), [&](auto& to, const auto& from, std::size_t width) {
        if (!from.empty()) to.assign(from.data() + first * width, from.data() + end * width);
      });
      return block;
    });
  };
  for (std::size_t first = 0; first < rows.keys.size() || first == 0; first += most)
    add_piece(first, std::min(first + most, rows.keys.size()), std::identity());
  constexpr std::size_t most_counts = block_bytes / (2 * sizeof(RowKey));
  for (std::size_t first = 0; first < rows.counts.keys.size(); first += most_counts)
    add_piece(first, std::min(first + most_counts, rows.counts.keys.size()), std::mem_fn(&SparseState::counts));
}

std::optional<Block> BlockList::operator()() {
  if (pieces_.empty()) return std::nullopt;
  Block block = pieces_.front()();
  pieces_.pop_front();
  return block;
}

SavedState saved_state_of(Snapshot snapshot) {
  const auto whole = std::make_shared<Snapshot>(std::move(snapshot));
  return {whole, [whole] {
            BlockList list;
            for (const auto& [table, state] : whole->tables) {
              for (const auto& [name, tensor] : state.tensors) {
                list.add({table, name, "", 0, tensor.steps}, tensor.weights, tensor.weights.size());
                for (const auto& [slot, values] : tensor.slots) list.add({table, name, slot}, values, values.size());
              }
            }
            for (const auto& [table, rows] : whole->sparse_tables) list.add(table, rows);
            return list;
          }};
}

void SnapshotBuilder::add(const Block& block) {
  if (const auto* sparse = std::get_if<RowBlock>(&block)) {
    const auto append = [](auto& to, const auto& from, std::size_t /*width*/) {
      to.insert(to.end(), from.begin(), from.end());
    };
    SparseState& rows = snapshot_.sparse_tables[sparse->table];
    for_each_array(rows, sparse->rows, append);
    for_each_array(rows.counts, sparse->rows.counts, append);
    return;
  }
  const auto& [table, name, slot, offset, steps, values] = std::get<DenseBlock>(block);
  const auto array_in = [&](TensorState& tensor) -> auto& {
    return slot.empty() ? tensor.weights : tensor.slots[slot];
  };
  TensorState& tensor = snapshot_.tables[table].tensors[name];
  auto& array = array_in(tensor);
  if (const auto count = TensorShape{.shape = tensor.shape}.count(); array.empty() && count <= floats_left_) {
    floats_left_ -= count;
    floats_lacking_ += count;
    array.swap(array_in(spare_.tables[table].tensors[name]));
    array.reserve(count);
    prefer_huge_pages(std::as_writable_bytes(std::span(array.data(), count)));
    array.resize(count);
  }
  if (!fits(offset, values.size(), array.size())) throw running_error("a block lies outside tensor '{}'", name);
  std::ranges::copy(values, array.data() + offset);
  floats_lacking_ -= values.size();
  if (offset == 0 && steps) tensor.steps = *steps;
}

Snapshot SnapshotBuilder::finish() {
  if (floats_lacking_ != 0) throw running_error("a tensor lacks some of its blocks");
  for (auto& [table, state] : snapshot_.tables) {  // An empty tensor lies in no block, but has the slots of the rest.
    for (auto& [name, tensor] : state.tensors) {
      if (!tensor.weights.empty()) continue;
      for (const auto& other : state.tensors | std::views::values) {
        for (const auto& slot : other.slots | std::views::keys) tensor.slots[slot];
      }
    }
  }
  for (auto& [name, rows] : snapshot_.sparse_tables) {
    require_whole_rows(rows, name);
    keep_rows(rows, rising_order(rows.keys));
    const auto order = rising_order(rows.counts.keys);
    for_each_array(rows.counts, rows.counts,
                   [&](auto& array, const auto& /*same*/, std::size_t width) { keep_places(array, width, order); });
  }
  return std::move(snapshot_);
}

void require_values(std::span<const float> values, std::size_t count, const std::string& what) {
  require_count(values.size(), count, what);
  if (!std::isfinite(kernels::peak(values))) throw input_error("{} holds NaN or infinity", what);
}

void require_fit(std::span<const TableSpec> tables, const SavedState& saved) {
  std::map<std::array<std::string, 3>, std::size_t> counts;  // By table, tensor and slot.
  const auto require_rows = [](const TableSpec& spec, const SparseState& rows) {
    RowFormat(spec).require_fit(rows, fmt::format("table '{}' in the snapshot", spec.name));
  };
  for (const TableSpec& spec : tables) {
    const auto& [dense, texts, sparse] = *saved.outline;
    if (spec.rows && sparse.contains(spec.name)) require_rows(spec, {.width = sparse.at(spec.name).width});
    if (spec.rows || !dense.contains(spec.name)) continue;
    require_shapes(spec, dense.at(spec.name));
    for (const auto& tensor : spec.tensors) counts[{spec.name, tensor.name, ""}] = 0;
  }
  for (const BlockSource source = saved.blocks(); const auto block = source();) {
    const auto spec = std::ranges::find(tables, table_of(*block), &TableSpec::name);
    const auto* dense = std::get_if<DenseBlock>(&*block);
    if (spec == tables.end() || spec->rows.has_value() == (dense != nullptr)) continue;
    if (dense == nullptr) {
      require_rows(*spec, std::get<RowBlock>(*block).rows);
      continue;
    }
    const auto what = name_of(dense->table, dense->tensor, dense->slot);
    if (!counts.contains({dense->table, dense->tensor, ""})) throw input_error("{} is not in its outline", what);
    counts[{dense->table, dense->tensor, dense->slot}] += dense->values.size();
    require_values(dense->values, dense->values.size(), what);
    const auto is_squares = [&](const Slot& slot) { return slot.holds_squares && slot.name == dense->slot; };
    if (std::ranges::any_of(state_slots(spec->plan, 0), is_squares) &&
        std::ranges::any_of(dense->values, [](float value) { return value < 0; })) {
      throw input_error("{} holds a negative number", what);
    }
  }
  for (const auto& [key, count] : counts) {
    const TensorShape tensor{.shape = saved.outline->tables.at(key[0]).tensors.at(key[1]).shape};
    require_count(count, tensor.count(), name_of(key[0], key[1], key[2]));
  }
}

}  // namespace paceline

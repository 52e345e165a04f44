#include "runtime/wire/table_spec.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <tuple>

#include <fmt/ranges.h>

#include "base/errors.hpp"
#include "runtime/wire/control.hpp"
#include "transport/frame.hpp"

namespace paceline {
namespace {

constexpr std::size_t max_tensors = 100'000;
constexpr std::size_t max_name_bytes = 256;
constexpr std::size_t max_dimensions = 16;
constexpr double max_table_bytes = 0x1p40;
constexpr std::uint64_t least_chunk_bytes = std::uint64_t{4} << 10;
constexpr std::uint64_t max_chunk_bytes = std::uint64_t{64} << 20;
constexpr std::uint64_t max_counter_bytes = std::uint64_t{64} << 30;
// With 24 bits to a draw, a normal one lies within so many deviations.
constexpr float widest_draw = 6;

void require_name(const std::string& name) {
  if (name.empty() || name.size() > max_name_bytes) {
    throw input_error("tables and tensors need names of 1 to {} bytes", max_name_bytes);
  }
}

std::map<std::string_view, const TensorShape*> by_name(const TableSpec& spec) {
  std::map<std::string_view, const TensorShape*> tensors;
  for (const auto& tensor : spec.tensors) {
    if (!tensors.emplace(tensor.name, &tensor).second) {
      throw input_error("table '{}' has two tensors called '{}'", spec.name, tensor.name);
    }
  }
  return tensors;
}

std::string describe(const std::map<std::string_view, const TensorShape*>& tensors, std::string_view name) {
  const auto found = tensors.find(name);
  if (found == tensors.end()) return "is missing";
  const TensorShape& tensor = *found->second;
  const auto* pairs = tensor.halves == Halves::bf16 ? " in pairs of bf16" : " in pairs of fp16";
  const auto strides = tensor.strides.empty() ? "" : fmt::format(" with strides [{}]", fmt::join(tensor.strides, ", "));
  return fmt::format("has shape [{}]{}{} and depth {}", fmt::join(tensor.shape, ", "), strides,
                     tensor.halves == Halves::none ? "" : pairs, tensor.depth);
}

bool has_dense_strides(const TensorShape& tensor) {
  if (tensor.strides.empty()) return true;
  if (tensor.strides.size() != tensor.shape.size()) return false;
  std::multimap<std::size_t, std::size_t> extents;  // By stride.
  for (std::size_t at = 0; at < tensor.shape.size(); ++at) {
    if (tensor.shape[at] != 1) extents.emplace(tensor.strides[at], tensor.shape[at]);
  }
  std::size_t next = 1;
  return std::ranges::all_of(extents,
                             [&](const auto& each) { return each.first == std::exchange(next, next * each.second); });
}

// Null if it suits.
const char* objection_to_plan(const Plan& plan, const RowShape& shape) {
  const Consistency& consistency = plan.consistency;
  if (consistency.on_ring || consistency.quorum || consistency.plugin || consistency.stretch > 0) {
    return "a consistency other than bsp, ssp or asp";
  }
  if (consistency.correction > Correction::none) return "a correction";
  if (consistency.look_ahead > 0.0F) return "look-ahead";
  if (is_compressed(plan)) return "compression";
  if (consistency.fragments > 1) return "fragments";
  if (std::holds_alternative<Mean>(plan.rule)) return "the rule Mean";
  return shape.holds_integers && !std::holds_alternative<Add>(plan.rule) ? "an optimizer for integers" : nullptr;
}

void validate_rows(const TableSpec& spec) {
  const RowShape shape = spec.rows.value_or(RowShape());
  if (shape.width < 1 || shape.width > max_row_width || !spec.tensors.empty()) {
    throw input_error("table '{}' has a width of {}, but that must be from 1 to {}", spec.name, shape.width,
                      max_row_width);
  }
  const Initialiser& initial = shape.initial;
  const float most = shape.holds_integers ? 0x1p30F : 0x1p127F;
  if (initial.kind > Initialiser::Kind::normal ||
      !(initial.spread >= 0 && std::abs(initial.mean) + widest_draw * initial.spread <= most)) {
    throw input_error("table '{}' starts from a mean of {} and a spread of {}, which its rows cannot hold", spec.name,
                      initial.mean, initial.spread);
  }
  if (shape.admit_after < 1 || shape.admit_after > max_admit_after) {
    throw input_error("admit_after is {} for table '{}', but must be from 1 to {}", shape.admit_after, spec.name,
                      max_admit_after);
  }
  if (shape.expire_after > max_age) {
    throw input_error("expire_after is {} for table '{}', but must be at most 2^40", shape.expire_after, spec.name);
  }
  if (shape.counter_bytes < counter_unit_bytes || shape.counter_bytes > max_counter_bytes) {
    throw input_error("counter_bytes is {} for table '{}', but must be from 4 MiB to 64 GiB", shape.counter_bytes,
                      spec.name);
  }
  if (const char* what = objection_to_plan(spec.plan, shape)) {
    throw input_error("table '{}' is sparse, and so cannot have {}", spec.name, what);
  }
}

}  // namespace

std::size_t TensorShape::count() const {
  return std::accumulate(shape.begin(), shape.end(), std::size_t{1}, std::multiplies());
}

bool pushed_before(const TensorShape& one, const TensorShape& other) {
  return std::tie(one.depth, one.name) > std::tie(other.depth, other.name);
}

bool has_same_rule(const Plan& one, const Plan& other) {
  return encode(TableSpec{.plan = {one.rule}}) == encode(TableSpec{.plan = {other.rule}});
}

void require_fit_for_halves(const TableSpec& spec, const Plan& plan) {
  const Consistency& consistency = plan.consistency;
  const bool fits = std::holds_alternative<Mean>(plan.rule) && consistency.in_rounds && !consistency.on_ring &&
                    !consistency.quorum && !consistency.plugin && !is_compressed(plan);
  for (const auto& tensor : spec.tensors) {
    if (tensor.halves > Halves::fp16) throw input_error("tensor '{}' has halves of no known kind", tensor.name);
    if (tensor.halves == Halves::none || fits) continue;
    throw input_error(
        "tensor '{}' of table '{}' holds halves, which needs the rule Mean under bsp, with no compression", tensor.name,
        spec.name);
  }
}

void validate(const TableSpec& spec) {
  require_name(spec.name);
  if (spec.tensors.size() > max_tensors) throw input_error("table '{}' has over {} tensors", spec.name, max_tensors);
  double bytes = 0;  // Not an integer, which could overflow.
  for (const auto& tensor : spec.tensors) {
    require_name(tensor.name);
    if (tensor.shape.size() > max_dimensions) {
      throw input_error("tensor '{}' has over {} dimensions", tensor.name, max_dimensions);
    }
    bytes += std::accumulate(tensor.shape.begin(), tensor.shape.end(), double{sizeof(float)},
                             [](double product, std::size_t extent) { return product * static_cast<double>(extent); });
  }
  if (!(bytes <= max_table_bytes)) throw input_error("table '{}' is larger than 1 TiB", spec.name);
  (void)by_name(spec);
  for (const auto& tensor : spec.tensors) {
    if (!has_dense_strides(tensor)) throw input_error("the strides of tensor '{}' leave gaps or overlap", tensor.name);
  }
  if (spec.chunk_bytes < least_chunk_bytes || spec.chunk_bytes > max_chunk_bytes) {
    throw input_error("chunk_bytes is {}, but must be from {} to {}", spec.chunk_bytes, least_chunk_bytes,
                      max_chunk_bytes);
  }
  if (spec.window > max_slots) throw input_error("window is {}, but must be at most {}", spec.window, max_slots);
  validate(spec.plan);
  require_fit_for_halves(spec, spec.plan);
  if (spec.rows) validate_rows(spec);
}

void require_same(const TableSpec& one, Rank one_worker, const TableSpec& other, Rank other_worker) {
  if (encode(one) == encode(other)) return;
  if (one.name != other.name) {
    throw input_error("worker {} declares table '{}' where worker {} declares '{}'; declare tables in one order",
                      one_worker.value, one.name, other_worker.value, other.name);
  }
  if (encode(TableSpec{.rows = one.rows}) != encode(TableSpec{.rows = other.rows})) {
    throw input_error(
        "workers {} and {} declare table '{}' with rows of different width, type, initialiser, limit, admission or "
        "expiry",
        one_worker.value, other_worker.value, one.name);
  }
  const auto ones = by_name(one);
  const auto others = by_name(other);
  for (const auto* spec : {&one, &other}) {
    for (const auto& tensor : spec->tensors) {
      if (describe(ones, tensor.name) == describe(others, tensor.name)) continue;
      throw input_error("tensor '{}' of table '{}' {} on worker {}, but {} on worker {}", tensor.name, one.name,
                        describe(ones, tensor.name), one_worker.value, describe(others, tensor.name),
                        other_worker.value);
    }
  }
  throw input_error(
      "workers {} and {} declare table '{}' with different rules, consistency, schedules, chunks or compression",
      one_worker.value, other_worker.value, one.name);
}

}  // namespace paceline

#include "runtime/wire/table_spec.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>

#include <fmt/ranges.h>

#include "base/errors.hpp"
#include "runtime/partition/row_format.hpp"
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
  return fmt::format("has shape [{}] and depth {}", fmt::join(found->second->shape, ", "), found->second->depth);
}

}  // namespace

std::size_t TensorShape::count() const {
  return std::accumulate(shape.begin(), shape.end(), std::size_t{1}, std::multiplies());
}

bool pushed_before(const TensorShape& one, const TensorShape& other) {
  return std::tie(one.depth, one.name) > std::tie(other.depth, other.name);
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
  if (spec.chunk_bytes < least_chunk_bytes || spec.chunk_bytes > max_chunk_bytes) {
    throw input_error("chunk_bytes is {}, but must be from {} to {}", spec.chunk_bytes, least_chunk_bytes,
                      max_chunk_bytes);
  }
  if (spec.window > max_slots) throw input_error("window is {}, but must be at most {}", spec.window, max_slots);
  validate(spec.plan);
  if (spec.rows) validate_rows(spec);
}

void require_same(const TableSpec& one, Rank one_worker, const TableSpec& other, Rank other_worker) {
  if (encode(one) == encode(other)) return;
  if (one.name != other.name) {
    throw input_error("worker {} declares table '{}' where worker {} declares '{}'; declare tables in one order",
                      one_worker.value, one.name, other_worker.value, other.name);
  }
  if (encode(TableSpec{.rows = one.rows}) != encode(TableSpec{.rows = other.rows})) {
    throw input_error("workers {} and {} declare table '{}' with rows of different width, type, initialiser or limit",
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

#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <paceline/options.hpp>
#include <paceline/sparse_table.hpp>

#include "runtime/consistency/plan.hpp"

/// From the package's dataclasses, which have checked their types.
namespace paceline::python {

[[nodiscard]] Options options_of(nanobind::handle role);
[[nodiscard]] Plan plan_of(nanobind::handle plan);
[[nodiscard]] RowSpec row_spec_of(nanobind::handle rows);

/// NumPy's, which takes the memory over.
template <class Value>
nanobind::object array_of(std::vector<Value>&& values) {
  auto* owned = new std::vector<Value>(std::move(values));
  const nanobind::capsule owner(owned, [](void* memory) noexcept { delete static_cast<std::vector<Value>*>(memory); });
  return nanobind::ndarray<nanobind::numpy, Value>(owned->data(), {owned->size()}, owner).cast();
}

}  // namespace paceline::python

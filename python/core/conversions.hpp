#pragma once

#include <nanobind/nanobind.h>

#include <paceline/options.hpp>
#include <paceline/sparse_table.hpp>

#include "runtime/consistency/plan.hpp"

/// From the package's dataclasses, which have checked their types.
namespace paceline::python {

[[nodiscard]] Options options_of(nanobind::handle role);
[[nodiscard]] Plan plan_of(nanobind::handle plan);
[[nodiscard]] RowSpec row_spec_of(nanobind::handle rows);

}  // namespace paceline::python

#pragma once

#include <nanobind/ndarray.h>

#include "python/core/host.hpp"
#include "runtime/client/worker_role.hpp"
#include "runtime/client/worker_rows.hpp"

namespace paceline::python {

template <class Value>
using Flat = nanobind::ndarray<Value, nanobind::ndim<1>, nanobind::c_contig, nanobind::device::cpu>;

template <class Value>
std::span<Value> span_of(const Flat<Value>& array) {
  return {array.data(), array.size()};
}

/// paceline._core.Rows: a sparse table.
struct RowsHandle {
  [[nodiscard]] WorkerRows& rows() const { return **table; }

  std::shared_ptr<Host> host;
  std::shared_ptr<std::shared_ptr<WorkerRows>> table;
};

void bind_rows(nanobind::module_& module);

}  // namespace paceline::python

#pragma once

#include "python/core/host.hpp"
#include "runtime/client/worker_role.hpp"
#include "runtime/client/worker_rows.hpp"

namespace paceline::python {

/// paceline._core.Rows: a sparse table.
struct RowsHandle {
  [[nodiscard]] WorkerRows& rows() const { return **table; }

  std::shared_ptr<Host> host;
  std::shared_ptr<std::shared_ptr<WorkerRows>> table;
};

void bind_rows(nanobind::module_& module);

}  // namespace paceline::python

#pragma once

#include <nanobind/nanobind.h>

#include <memory>

namespace paceline::python {

class Host;

/// Returns a _core.Worker.
nanobind::object join_job(const std::shared_ptr<Host>& host, nanobind::handle role);

/// Worker, its dense tables and its snapshots.
void bind_tables(nanobind::module_& module);
void bind_subscriber(nanobind::module_& module);
/// The calls behind the torch.distributed backend.
void bind_communicator(nanobind::module_& module);
/// The calls behind paceline.torch.Sampler.
void bind_clusters(nanobind::module_& module);
void bind_dealing(nanobind::module_& module);

}  // namespace paceline::python

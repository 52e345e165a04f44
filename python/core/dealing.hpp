#pragma once

#include <nanobind/nanobind.h>

namespace paceline::python {

/// The calls behind paceline.torch.Sampler.
void bind_dealing(nanobind::module_& module);

}  // namespace paceline::python

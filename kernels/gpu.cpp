#include "kernels/gpu.hpp"

#include "base/errors.hpp"
#include "base/module.hpp"

namespace paceline {

Gpus& gpus() {
  try {
    return *reinterpret_cast<GpusEntry*>(load_module("cuda", gpus_entry))();
  } catch (const Error& error) {
    throw input_error("{}; build Paceline where the CUDA toolkit is installed", error.what());
  }
}

}  // namespace paceline

#pragma once

#include "models/backend.hpp"

namespace paceline::models {

struct DeviceRequest {
  std::string device = "auto";  ///< Or "cpu" or "cuda".
  int threads = 1;
  Precision precision = Precision::tf32;
  std::uint32_t rank = 0;
};

/// Where one worker computes.
struct DeviceChoice {
  std::shared_ptr<void> claim;
  std::unique_ptr<Backend> backend;
  std::optional<int> gpu;
  std::string description;  ///< It follows "computes on".
  bool is_shared = false;   ///< Another worker has the same GPU.
};

/// Takes the GPU that the fewest of this host's workers have, of whatever job, for as long as the result lives. Throws
/// Error if the device cannot be had; "auto" takes the CPU then, and its description says why.
[[nodiscard]] DeviceChoice choose_device(const DeviceRequest& request);

/// The PCI address of the GPU that it would take on an idle host. Empty if there is none.
[[nodiscard]] std::string first_choice_of_gpu(std::uint32_t rank);

/// Throws Error unless a GPU and NVIDIA's libraries are there. It takes no GPU's memory.
void require_gpu();
[[nodiscard]] std::unique_ptr<Backend> gpu_backend(int index, Precision precision);

}  // namespace paceline::models

#include <algorithm>
#include <array>

#include "kernels/cuda/launch.hpp"

namespace paceline::cuda {
namespace {

constexpr std::size_t block_threads = 256;
// Enough to fill any GPU many times over. Beyond it, each thread takes several indices.
constexpr std::size_t most_blocks = std::size_t{1} << 16;

template <class Element>
__global__ void for_each(std::size_t count, const Element element) {
  const std::size_t stride = std::size_t{gridDim.x} * blockDim.x;
  for (std::size_t at = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; at < count; at += stride) element(at);
}

template <class Element>
cudaError_t launch_one(cudaStream_t stream, std::size_t count, Element element) {
  const auto blocks = static_cast<unsigned>(std::min((count + block_threads - 1) / block_threads, most_blocks));
  std::array<void*, 2> arguments{&count, &element};
  // Unlike <<< >>>, this returns its own status and no earlier call's.
  return cudaLaunchKernel(for_each<Element>, dim3(blocks), dim3(block_threads), arguments.data(), 0, stream);
}

}  // namespace

int least_capability() { return std::min({__CUDA_ARCH_LIST__}) / 10; }

cudaError_t launch(cudaStream_t stream, std::size_t count, const kernels::Kernel& kernel) {
  if (count == 0) return cudaSuccess;  // A grid of no blocks is an error.
  return std::visit([&](const auto& element) { return launch_one(stream, count, element); }, kernel);
}

}  // namespace paceline::cuda

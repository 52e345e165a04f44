#include <cstdlib>

#include <fmt/ranges.h>

#include "kernels/cuda/cuda_device.hpp"
#include "kernels/cuda/launch.hpp"
#include "kernels/cuda/status.hpp"

namespace paceline::cuda {
namespace {

Error driver_trouble() {
  int version = 0;
  require(cudaDriverGetVersion(&version), "say which driver it has");
  if (version == 0) return input_error("this host has no NVIDIA driver (libcuda.so.1)");
  return input_error("the NVIDIA driver is too old: it runs CUDA {}.{}, and this build needs {}.0; upgrade the driver",
                     version / 1000, version % 1000 / 10, CUDART_VERSION / 1000);
}

int count_gpus() {
  int count = 0;
  const auto status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) throw driver_trouble();
  if (status == cudaErrorNoDevice || (status == cudaSuccess && count == 0)) {
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    throw input_error("the NVIDIA driver finds no GPU{}",
                      visible != nullptr ? fmt::format(" among CUDA_VISIBLE_DEVICES, which is '{}'", visible) : "");
  }
  if (status != cudaSuccess) {
    throw input_error("the NVIDIA driver does not start: {}; see whether nvidia-smi works", cudaGetErrorString(status));
  }
  return count;
}

cudaDeviceProp properties_of(int gpu) {
  cudaDeviceProp properties{};
  require(cudaGetDeviceProperties(&properties, gpu), "say what it is");
  const int least = least_capability();
  if (10 * properties.major + properties.minor >= least) return properties;
  throw input_error(
      "GPU {} ({}) has compute capability {}.{}, and this build needs {}.{}; hide it with CUDA_VISIBLE_DEVICES", gpu,
      properties.name, properties.major, properties.minor, least / 10, least % 10);
}

// A GPU is function 0 of its PCI device.
std::string pci_address_of(const cudaDeviceProp& properties) {
  return fmt::format("{:04x}:{:02x}:{:02x}.0", properties.pciDomainID, properties.pciBusID, properties.pciDeviceID);
}

class CudaGpus final : public Gpus {
  std::vector<GpuInfo> list() override {
    std::vector<GpuInfo> found;
    for (int gpu = 0, count = count_gpus(); gpu < count; ++gpu) {
      const auto properties = properties_of(gpu);
      const std::span id(reinterpret_cast<const unsigned char*>(properties.uuid.bytes), sizeof properties.uuid.bytes);
      found.push_back({properties.name, fmt::format("{:02x}", fmt::join(id, "")), pci_address_of(properties)});
    }
    return found;
  }

  std::shared_ptr<GpuDevice> open(int index) override {
    const int count = count_gpus();
    if (index < 0 || index >= count) throw input_error("there is no GPU {}: this process sees {}", index, count);
    (void)properties_of(index);
    return open_device(index);
  }
};

}  // namespace
}  // namespace paceline::cuda

extern "C" paceline::Gpus* paceline_gpus_2() {
  static paceline::cuda::CudaGpus gpus;
  return &gpus;
}

#include "kernels/cuda/cuda_device.hpp"

#include <cudaTypedefs.h>

#include <algorithm>
#include <cstring>

#include "kernels/cuda/cuda_stream.hpp"
#include "kernels/cuda/current_gpu.hpp"
#include "kernels/cuda/status.hpp"

namespace paceline::cuda {
namespace {

// Through the runtime, so that the module loads on a host with no driver and can say so.
template <class Function>
Function driver_function(const char* name, unsigned version) {
  void* address = nullptr;
  auto found = cudaDriverEntryPointSymbolNotFound;
  require(cudaGetDriverEntryPointByVersion(name, &address, version, cudaEnableDefault, &found), "look up ", name);
  if (found != cudaDriverEntryPointSuccess) throw running_error("the NVIDIA driver has no {}", name);
  return reinterpret_cast<Function>(address);
}

void require_driver(CUresult status, std::string_view action) {
  if (status != CUDA_SUCCESS) throw running_error("the GPU cannot {}: CUresult {}", action, static_cast<int>(status));
}

class CudaDevice final : public GpuDevice {
 public:
  explicit CudaDevice(int gpu) : gpu_(gpu), zeroing_(cuda::make_stream(gpu)) {}

  void select() override { require(cudaSetDevice(gpu_), "be selected"); }
  std::unique_ptr<Stream> make_stream() override { return cuda::make_stream(gpu_); }
  std::unique_ptr<Event> make_event() override { return cuda::make_event(gpu_); }
  std::unique_ptr<Stream> borrow_stream(void* handle) override { return cuda::borrow_stream(gpu_, handle); }

  std::shared_ptr<void> pin(std::span<std::byte> memory) override {
    if (memory.empty()) return nullptr;
    const CurrentGpu current(gpu_);
    require(cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterDefault), "pin host memory");
    return owning(memory.data(), cudaHostUnregister);
  }

  void open_to_rdma(std::span<std::byte> pages) override {
    const CurrentGpu current(gpu_);
    if (attribute(cudaDevAttrGPUDirectRDMASupported) == 0) throw running_error("this GPU has no GPUDirect RDMA");
    if (needs_flush() &&
        (attribute(cudaDevAttrGPUDirectRDMAFlushWritesOptions) & cudaFlushGPUDirectRDMAWritesOptionHost) == 0) {
      throw running_error("this GPU neither orders a card's writes nor can flush them");
    }
    // Without it, a program's cudaMemcpy may return before the card could read what it wrote.
    const unsigned on = 1;
    const auto set_attribute = driver_function<PFN_cuPointerSetAttribute_v6000>("cuPointerSetAttribute", 6000);
    require_driver(set_attribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address_of(pages)), "ready memory for RDMA");
  }

  int export_dma_buf(std::span<std::byte> pages) override {
    const CurrentGpu current(gpu_);
    CUdevice device{};
    int supported = 0;
    require_driver(driver_function<PFN_cuDeviceGet_v2000>("cuDeviceGet", 2000)(&device, gpu_), "be found");
    const auto get_attribute = driver_function<PFN_cuDeviceGetAttribute_v2000>("cuDeviceGetAttribute", 2000);
    require_driver(get_attribute(&supported, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, device), "be asked about dma-buf");
    if (supported == 0) throw running_error("it needs NVIDIA's open kernel module and Linux 5.12");
    int descriptor = -1;
    const auto get_handle =
        driver_function<PFN_cuMemGetHandleForAddressRange_v11070>("cuMemGetHandleForAddressRange", 11070);
    require_driver(get_handle(&descriptor, address_of(pages), pages.size(), CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0),
                   "export its memory");
    return descriptor;
  }

  void wait_for_rdma_writes(const char* what) override {
    const CurrentGpu current(gpu_);
    if (!needs_flush()) return;
    require(cudaDeviceFlushGPUDirectRDMAWrites(cudaFlushGPUDirectRDMAWritesTargetCurrentDevice,
                                               cudaFlushGPUDirectRDMAWritesToOwner),
            "flush ", what);
  }

 private:
  static CUdeviceptr address_of(std::span<std::byte> memory) { return reinterpret_cast<CUdeviceptr>(memory.data()); }

  [[nodiscard]] int attribute(cudaDeviceAttr which) const {
    int value = 0;
    require(cudaDeviceGetAttribute(&value, which, gpu_), "be asked what it can do");
    return value;
  }

  [[nodiscard]] bool needs_flush() const {
    return attribute(cudaDevAttrGPUDirectRDMAWritesOrdering) < cudaGPUDirectRDMAWritesOrderingOwner;
  }

  [[nodiscard]] std::shared_ptr<void> owning(void* memory, cudaError_t (*free)(void*)) const {
    return {memory, [gpu = gpu_, free](void* owned) {
              const CurrentGpu current(gpu, std::nothrow);
              release(free(owned));
            }};
  }

  std::shared_ptr<void> allocate_bytes(std::size_t bytes, Side side) override {
    const CurrentGpu current(gpu_);
    bytes = std::max<std::size_t>(bytes, 1);
    void* memory = nullptr;
    if (side == Side::host) {
      require(cudaHostAlloc(&memory, bytes, cudaHostAllocDefault), "get pinned host memory");
      return owning(std::memset(memory, 0, bytes), cudaFreeHost);
    }
    const auto status = cudaMalloc(&memory, bytes);
    if (status == cudaErrorMemoryAllocation) throw too_little_memory(bytes);
    require(status, "allocate memory");
    auto owner = owning(memory, cudaFree);
    // cudaMemset may return early, and no stream of ours would wait for it.
    require(cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(zeroing_->handle())), "zero its memory");
    zeroing_->wait("zeroing its memory");
    return owner;
  }

  [[nodiscard]] Error too_little_memory(std::size_t bytes) const {
    std::size_t free = 0;
    std::size_t total = 0;
    require(cudaMemGetInfo(&free, &total), "say how much memory it has");
    return out_of_gpu_memory(gpu_, bytes, free, total);
  }

  int gpu_;
  std::unique_ptr<Stream> zeroing_;
};

}  // namespace

std::shared_ptr<GpuDevice> open_device(int gpu) {
  const CurrentGpu current(gpu, std::nothrow);
  const auto status = current.status();
  if (status == cudaErrorMemoryAllocation) {
    throw input_error("GPU {} has too little free memory to start on; see with nvidia-smi what holds it", gpu);
  }
  if (status == cudaErrorDevicesUnavailable) {
    throw input_error("GPU {} is busy, and its compute mode lets no second process in; run fewer workers here", gpu);
  }
  require(status, "be opened");
  return std::make_shared<CudaDevice>(gpu);
}

}  // namespace paceline::cuda

#include "kernels/cuda/current_gpu.hpp"

#include <dlfcn.h>

#include "kernels/cuda/status.hpp"

namespace paceline::cuda {
namespace {

// The runtime has loaded the driver before any GPU is opened. Linking with it would keep the module from loading on a
// host that has none.
template <class Function>
Function* loaded_driver_function(const char* name) {
  void* driver = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  void* address = driver != nullptr ? ::dlsym(driver, name) : nullptr;
  check(address != nullptr, "a driver that has found a GPU is loaded, and has contexts");
  return reinterpret_cast<Function*>(address);
}

bool get_context(CUcontext& context) {
  static auto* const function = loaded_driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  return function(&context) == CUDA_SUCCESS;
}

// It fails only as the process ends.
void set_context(CUcontext context) {
  static auto* const function = loaded_driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  (void)function(context);
}

}  // namespace

CurrentGpu::CurrentGpu(int gpu, std::nothrow_t /*tag*/) noexcept
    : knows_before_(get_context(before_)), status_(cudaSetDevice(gpu)) {}

CurrentGpu::CurrentGpu(int gpu) : CurrentGpu(gpu, std::nothrow) { require(status_, "be selected"); }

CurrentGpu::~CurrentGpu() {
  CUcontext now = nullptr;
  if (knows_before_ && get_context(now) && now != before_) set_context(before_);
}

}  // namespace paceline::cuda

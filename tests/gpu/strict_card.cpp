// With the strict GPU's module preloaded, these give Soft-RoCE the GPUDirect paths that STRICT_CARD_HAS names:
// dma-buf, peermem or both. It registers a window on the GPU's memory, under the GPU's addresses. Any other call is
// passed on, and Soft-RoCE refuses the GPU's memory as a card without those paths does.
//
// STRICT_CARD_MISSES may name its reads or its writes, which then end well but go to other memory, as behind an IOMMU.

#include <dlfcn.h>
#include <sys/mman.h>

#include <infiniband/verbs.h>

#include "tests/gpu/strict_gpu.hpp"

namespace {

using paceline::test::variable_has;

template <class Function>
Function* original(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(::dlopen("libibverbs.so.1", RTLD_NOW), name));
}

ibv_mr* register_through_window(ibv_pd* pd, void* address, size_t length, unsigned access, bool has_path) {
  const bool is_written = (access & IBV_ACCESS_REMOTE_WRITE) != 0;
  void* window = has_path ? paceline::test::strict_window(address, length, is_written) : nullptr;
  if (window != nullptr && variable_has("STRICT_CARD_MISSES", is_written ? "writes" : "reads")) {
    window = ::mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  }
  return original<decltype(ibv_reg_mr_iova2)>("ibv_reg_mr_iova2")(pd, window != nullptr ? window : address, length,
                                                                  reinterpret_cast<std::uintptr_t>(address), access);
}

}  // namespace

extern "C" ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* addr, size_t length, uint64_t /*iova*/, unsigned access) {
  return register_through_window(pd, addr, length, access, variable_has("STRICT_CARD_HAS", "peermem"));
}

extern "C" ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access) {
  if (!variable_has("STRICT_CARD_HAS", "dma-buf") || !paceline::test::is_strict_dma_buf(fd) || offset != 0) {
    return original<decltype(ibv_reg_dmabuf_mr)>("ibv_reg_dmabuf_mr")(pd, offset, length, iova, fd, access);
  }
  auto* address = reinterpret_cast<void*>(iova);  // NOLINT(performance-no-int-to-ptr)
  return register_through_window(pd, address, length, static_cast<unsigned>(access), true);
}

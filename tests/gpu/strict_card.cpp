// With the strict GPU's module preloaded, these give Soft-RoCE the GPUDirect paths that STRICT_CARD_HAS names:
// dma-buf, peermem or both. It registers a window on the GPU's memory, under the GPU's addresses. Any other call is
// passed on, and Soft-RoCE refuses the GPU's memory as a card without those paths does.

#include <dlfcn.h>

#include <infiniband/verbs.h>

#include "tests/gpu/strict_gpu.hpp"

namespace {

using paceline::test::variable_has;

template <class Function>
Function* original(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(::dlopen("libibverbs.so.1", RTLD_NOW), name));
}

ibv_mr* register_through_window(ibv_pd* pd, void* address, size_t length, unsigned access, bool has_path) {
  void* window =
      has_path ? paceline::test::strict_window(address, length, (access & IBV_ACCESS_REMOTE_WRITE) != 0) : nullptr;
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

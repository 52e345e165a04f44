// Preloaded into a process, it makes Soft-RoCE and this kernel look like others, by the words in VERBS_LOOK_LIKE:
//   efa         every card has EFA's type of transport
//   old-kernel  pinned pages are not copied at a fork
//   old-library there is none of the calls that the module looks up
// It prints the access flags of each registration if VERBS_SHOW_FLAGS is set.

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>

#include <infiniband/verbs.h>

namespace {

bool looks_like(std::string_view word) {
  const char* words = std::getenv("VERBS_LOOK_LIKE");
  return words != nullptr && std::string_view(words).find(word) != std::string_view::npos;
}

void* real_dlsym(void* library, const char* name) {
  static auto* const real = reinterpret_cast<decltype(dlsym)*>(::dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5"));
  return real(library, name);
}

void* in_libibverbs(const char* name) { return real_dlsym(::dlopen("libibverbs.so.1", RTLD_NOW), name); }

ibv_fork_status fork_protection_is_off() { return IBV_FORK_DISABLED; }

ibv_mr* register_aloud(ibv_pd* domain, void* address, size_t length, uint64_t iova, unsigned access) {
  std::fprintf(stderr, "access %u\n", access);
  return reinterpret_cast<decltype(ibv_reg_mr_iova2)*>(in_libibverbs("ibv_reg_mr_iova2"))(domain, address, length, iova,
                                                                                          access);
}

}  // namespace

extern "C" ibv_device** ibv_get_device_list(int* num_devices) {
  auto** devices = reinterpret_cast<decltype(ibv_get_device_list)*>(in_libibverbs("ibv_get_device_list"))(num_devices);
  for (auto** device = devices; looks_like("efa") && devices != nullptr && *device != nullptr; ++device) {
    (*device)->transport_type = IBV_TRANSPORT_UNSPECIFIED;
  }
  return devices;
}

extern "C" void* dlsym(void* handle, const char* name) noexcept {
  const std::string_view call = name;
  if (!call.starts_with("ibv_")) return real_dlsym(handle, name);
  if (looks_like("old-library")) return nullptr;
  if (looks_like("old-kernel") && call == "ibv_is_fork_initialized") {
    return reinterpret_cast<void*>(fork_protection_is_off);
  }
  if (std::getenv("VERBS_SHOW_FLAGS") != nullptr && call == "ibv_reg_mr_iova2") {
    return reinterpret_cast<void*>(register_aloud);
  }
  return in_libibverbs(name);
}

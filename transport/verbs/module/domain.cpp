#include "transport/verbs/module/domain.hpp"

#include <sys/resource.h>

namespace paceline::verbs {
namespace {

struct DeviceRegion final : Region {
  std::shared_ptr<DeviceDomain> domain;
  Handle<ibv_mr, ibv_dereg_mr> region;
};

}  // namespace

Error pinning_error(const char* action, std::size_t bytes) {
  const int cause = errno;
  rlimit limit{};
  if ((cause == ENOMEM || cause == EPERM) && ::getrlimit(RLIMIT_MEMLOCK, &limit) == 0 &&
      limit.rlim_cur != RLIM_INFINITY) {
    return input_error(
        "cannot {}: {} more bytes would pass the locked-memory limit of {} bytes; raise it with `ulimit -l unlimited`, "
        "or with memlock in /etc/security/limits.conf",
        action, bytes, limit.rlim_cur);
  }
  return running_error("cannot {} ({} bytes): {}", action, bytes, errno_text(cause));
}

DeviceDomain::DeviceDomain(std::shared_ptr<ibv_context> context, bool relaxed_ordering)
    : context_(std::move(context)),
      domain_(created(ibv_alloc_pd(context_.get()), "make an RDMA protection domain")),
      relaxed_ordering_(relaxed_ordering) {}

// A payload is read only after the completion of the send behind it, so the order in which it lands does not matter.
// That send lands in `local_write` memory, which stays strictly ordered. A card without the flag ignores it.
unsigned DeviceDomain::flags_for(Access access) const {
  if (access == Access::local_write) return IBV_ACCESS_LOCAL_WRITE;
  const unsigned rights = access == Access::source ? 0 : IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
  return relaxed_ordering_ ? rights | IBV_ACCESS_RELAXED_ORDERING : rights;
}

std::shared_ptr<Region> DeviceDomain::register_memory(std::span<std::byte> memory, Access access) {
  static auto* const with_optional_flags = newer_call<decltype(ibv_reg_mr_iova2)>("ibv_reg_mr_iova2");
  if (with_optional_flags == nullptr) {
    const auto flags = static_cast<int>(flags_for(access) & ~unsigned{IBV_ACCESS_RELAXED_ORDERING});
    // The brackets keep the macro of that name out, which calls the newer function.
    return own((ibv_reg_mr)(get(), memory.data(), memory.size(), flags), memory.size());
  }
  const auto address = reinterpret_cast<std::uintptr_t>(memory.data());
  return own(with_optional_flags(get(), memory.data(), memory.size(), address, flags_for(access)), memory.size());
}

std::shared_ptr<Region> DeviceDomain::register_dma_buf(int descriptor, std::span<std::byte> memory, Access access) {
  static auto* const call = newer_call<decltype(ibv_reg_dmabuf_mr)>("ibv_reg_dmabuf_mr");
  if (call == nullptr) throw input_error("this host's libibverbs is too old for it");
  const auto address = reinterpret_cast<std::uintptr_t>(memory.data());
  return own(call(get(), 0, memory.size(), address, descriptor, static_cast<int>(flags_for(access))), memory.size());
}

std::shared_ptr<Region> DeviceDomain::own(ibv_mr* region, std::size_t bytes) {
  if (region == nullptr) throw pinning_error("register memory for RDMA", bytes);
  auto result = std::make_shared<DeviceRegion>();
  result->domain = shared_from_this();
  result->region.reset(region);
  result->local_key = result->region->lkey;
  result->remote_key = result->region->rkey;
  return result;
}

}  // namespace paceline::verbs

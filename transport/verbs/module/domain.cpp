#include "transport/verbs/module/domain.hpp"

#include <sys/resource.h>

namespace paceline::verbs {
namespace {

struct DeviceRegion final : Region {
  std::shared_ptr<DeviceDomain> domain;
  Handle<ibv_mr, ibv_dereg_mr> region;
};

unsigned access_flags(Domain::Access access) {
  if (access == Domain::Access::source) return 0;
  return IBV_ACCESS_LOCAL_WRITE | (access == Domain::Access::remote_write ? IBV_ACCESS_REMOTE_WRITE : 0);
}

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

DeviceDomain::DeviceDomain(ibv_context* device) : domain_(created(ibv_alloc_pd(device), "open an RDMA device")) {}

std::shared_ptr<Region> DeviceDomain::register_memory(std::span<std::byte> memory, Access access) {
  return own(ibv_reg_mr(get(), memory.data(), memory.size(), access_flags(access)), memory.size());
}

std::shared_ptr<Region> DeviceDomain::register_dma_buf(int descriptor, std::span<std::byte> memory, Access access) {
  const auto address = reinterpret_cast<std::uintptr_t>(memory.data());
  return own(ibv_reg_dmabuf_mr(get(), 0, memory.size(), address, descriptor, static_cast<int>(access_flags(access))),
             memory.size());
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

std::shared_ptr<DeviceDomain> Domains::of(ibv_context* device) {
  auto& domain = domains_[device];
  if (!domain) domain = std::make_shared<DeviceDomain>(device);
  return domain;
}

}  // namespace paceline::verbs

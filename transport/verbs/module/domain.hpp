#pragma once

#include <map>

#include "transport/verbs/module/handles.hpp"
#include "transport/verbs/provider.hpp"

namespace paceline::verbs {

class DeviceDomain final : public Domain, public std::enable_shared_from_this<DeviceDomain> {
 public:
  explicit DeviceDomain(ibv_context* device);

  [[nodiscard]] ibv_pd* get() const { return domain_.get(); }
  [[nodiscard]] std::shared_ptr<Region> register_memory(std::span<std::byte> memory, Access access) override;
  [[nodiscard]] std::shared_ptr<Region> register_dma_buf(int descriptor, std::span<std::byte> memory,
                                                         Access access) override;

 private:
  [[nodiscard]] std::shared_ptr<Region> own(ibv_mr* region, std::size_t bytes);

  Handle<ibv_pd, ibv_dealloc_pd> domain_;
};

/// One domain a device. Which device a connection uses is known only once its address is resolved.
class Domains {
 public:
  [[nodiscard]] std::shared_ptr<DeviceDomain> of(ibv_context* device);

 private:
  std::map<ibv_context*, std::shared_ptr<DeviceDomain>> domains_;
};

/// Explains why the device refused `bytes` of memory, from errno.
[[nodiscard]] Error pinning_error(const char* action, std::size_t bytes);

}  // namespace paceline::verbs

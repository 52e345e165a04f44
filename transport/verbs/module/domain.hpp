#pragma once

#include "transport/verbs/module/handles.hpp"
#include "transport/verbs/provider.hpp"

namespace paceline::verbs {

class DeviceDomain final : public Domain, public std::enable_shared_from_this<DeviceDomain> {
 public:
  DeviceDomain(std::shared_ptr<ibv_context> context, bool relaxed_ordering);

  [[nodiscard]] ibv_pd* get() const { return domain_.get(); }
  [[nodiscard]] std::shared_ptr<Region> register_memory(std::span<std::byte> memory, Access access) override;
  [[nodiscard]] std::shared_ptr<Region> register_dma_buf(int descriptor, std::span<std::byte> memory,
                                                         Access access) override;

 private:
  [[nodiscard]] std::shared_ptr<Region> own(ibv_mr* region, std::size_t bytes);
  [[nodiscard]] unsigned flags_for(Access access) const;

  std::shared_ptr<ibv_context> context_;
  Handle<ibv_pd, ibv_dealloc_pd> domain_;
  bool relaxed_ordering_;
};

/// Explains why the device refused `bytes` of memory, from errno.
[[nodiscard]] Error pinning_error(const char* action, std::size_t bytes);

}  // namespace paceline::verbs

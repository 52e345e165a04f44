#pragma once

#include "kernels/gpu.hpp"
#include "runtime/wire/role.hpp"

namespace paceline {

/// Shows whether an RDMA card and a GPU really see each other's bytes. Registering the GPU's memory does not: behind an
/// IOMMU or a PCIe switch with ACS, a transfer may fail, hang, or end well and move something else.
///
/// Over a link from this process to itself, the card reads one pattern out of the GPU and writes another into it. The
/// methods are called in their order here.
class GpuDirectTrial {
 public:
  static constexpr std::size_t bytes = 4 * gpu_page_bytes;

  /// Both arenas lie on the GPU, have `bytes`, and are ready for RDMA. The card reads `source` and writes `target`.
  GpuDirectTrial(std::shared_ptr<Arena> source, std::shared_ptr<Arena> target);

  /// Blocks its thread.
  void fill(Stream& stream);
  /// Through that port, and no other. It keeps its failure for verify().
  awaitable<void> transfer(Role& role, std::string port);
  [[nodiscard]] bool has_transferred() const { return has_transferred_; }
  /// Blocks its thread. Throws the reason why the card is not to be trusted.
  void verify(GpuDevice& device, Stream& stream);

 private:
  std::shared_ptr<Arena> source_;
  std::shared_ptr<Arena> target_;
  std::shared_ptr<Arena> sent_;      // By the card, to the target.
  std::shared_ptr<Arena> received_;  // By the card, from the source.
  bool has_transferred_ = false;
  std::optional<Error> failure_;
};

}  // namespace paceline

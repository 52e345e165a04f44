#pragma once

#include <vector>

#include "base/errors.hpp"
#include "kernels/device.hpp"

/// The seam between the logic of GPU workers and the module that calls CUDA. Tests put a strict fake behind it.
namespace paceline {

/// Memory for a table comes in these, which is what a card maps a GPU's memory in.
constexpr std::size_t gpu_page_bytes = std::size_t{64} << 10;

/// Its calls, and those of its streams and events, leave the calling thread's current GPU as it is.
class GpuDevice : public Device {
 public:
  [[nodiscard]] std::string_view name() const final { return "cuda"; }

  /// But this makes it the current one, as NVIDIA's libraries need.
  virtual void select() = 0;
  /// A stream that stays its maker's. Null is the default stream.
  [[nodiscard]] virtual std::unique_ptr<Stream> borrow_stream(void* handle) = 0;
  /// Pins memory of the host for as long as the result lives.
  [[nodiscard]] virtual std::shared_ptr<void> pin(std::span<std::byte> memory) = 0;

  /// Readies whole pages for an RDMA card. Throws the reason if this GPU cannot be used with one.
  virtual void open_to_rdma(std::span<std::byte> pages) = 0;
  /// Returns a dma-buf's descriptor, which the caller closes, or throws the reason why there is none.
  [[nodiscard]] virtual int export_dma_buf(std::span<std::byte> pages) = 0;
  /// Blocks until what a card has written can be seen by work that is given from now on.
  virtual void wait_for_rdma_writes(const char* what) = 0;
};

struct GpuInfo {
  std::string model;
  std::string id;           ///< The same in every process, however each numbers its GPUs.
  std::string pci_address;  ///< As sysfs spells it, such as 0000:3b:00.0.
};

class Gpus {
 public:
  virtual ~Gpus() = default;

  /// Those that this process may use; never none, since it throws the cause and the remedy instead. It takes no GPU's
  /// memory.
  [[nodiscard]] virtual std::vector<GpuInfo> list() = 0;
  [[nodiscard]] virtual std::shared_ptr<GpuDevice> open(int index) = 0;
};

[[nodiscard]] inline Error out_of_gpu_memory(int gpu, std::size_t wanted, std::size_t free, std::size_t total) {
  return input_error(
      "GPU {} has too little memory: {} MiB more are needed, and {} of its {} MiB are free; use a smaller batch, or "
      "fewer workers on it",
      gpu, (wanted >> 20) + 1, free >> 20, total >> 20);
}

/// Loads the module. Throws Error with the cause and the remedy if it cannot.
[[nodiscard]] Gpus& gpus();

/// The module's one symbol. Its number changes with these headers, so that a stale module is refused.
using GpusEntry = Gpus*();
constexpr const char* gpus_entry = "paceline_gpus_2";

}  // namespace paceline

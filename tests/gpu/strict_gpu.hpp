#pragma once

#include <functional>

#include "kernels/gpu.hpp"

/// A GPU that forgives nothing, built as a module to stand in the place of the CUDA one.
/// - Its memory faults if the host touches it, whenever no work is running.
/// - Work runs only once something waits for it, which is as late as is allowed; but now and then a stream that nobody
///   waits for runs ahead.
/// - What an RDMA card writes cannot be seen until it has been waited for.
///
/// It is set up through the environment:
///   STRICT_GPU_COUNT    how many there are (1)
///   STRICT_GPU_MIB      the memory of each
///   STRICT_GPU_REFUSES  any of: "open 0" and so on, "rdma", "export", "pin"
///   STRICT_GPU_IGNORES  the name of a wait, which then returns at once
///   STRICT_GPU_LOG      a file, which gets a line for each kind of wait, and for what a good worker never does
namespace paceline::test {

/// What Stream::handle() points to.
class StrictQueue {
 public:
  virtual void give(std::function<void()> work) = 0;
  /// Runs it now, on the one thread that runs all work.
  virtual void run_on_device(const std::function<void()>& work) = 0;

 protected:
  ~StrictQueue() = default;
};

/// For the card in strict_card.cpp. Returns memory through which the card reads or writes `pages`, or null if those are
/// the host's.
[[nodiscard]] void* strict_window(const void* pages, std::size_t bytes, bool is_written);
[[nodiscard]] bool is_strict_memory(const void* address);
[[nodiscard]] bool is_strict_dma_buf(int descriptor);
[[nodiscard]] bool variable_has(const char* name, std::string_view word);

}  // namespace paceline::test

#pragma once

#include <map>

#include "kernels/gpu.hpp"
#include "runtime/client/copy_thread.hpp"
#include "runtime/client/gpu_direct_trial.hpp"
#include "runtime/client/worker_table.hpp"

namespace paceline {

/// The tensors that a program sees of a table on a GPU. The table's own arenas stay on the host, where the ring and
/// cuts work on them, and are what a chunk is staged through. A chunk is *direct* if an RDMA card moves it instead.
///
/// All waits for the GPU are on two copy threads, one for each way. Worker's executor only, except where said.
class GpuCopy {
 public:
  GpuCopy(WorkerTable& table, GpuAccess gpu, std::shared_ptr<Arena> weights, std::shared_ptr<Arena> gradients);

  /// Only the first call does anything.
  awaitable<void> allocate();
  /// Before the table's route opens. Pins the host's arenas, and readies the GPU's for RDMA if a link has that and
  /// passes a trial.
  awaitable<void> open();
  /// Makes the chunks of `owner` direct, if its link can reach the GPU. Returns the arena that it is to put into.
  [[nodiscard]] Arena& reach(Peer& shard, std::uint32_t owner);

  /// Has that owner's chunks go through the host from now on, even those that have been released.
  awaitable<void> stage(std::uint32_t owner);
  awaitable<void> upload(std::vector<std::uint32_t> chunks);
  /// Once the route is open.
  void log_paths();
  /// Before the host's arena of weights is renewed.
  awaitable<void> close();

  [[nodiscard]] Arena& weights() const { return *weights_.gpu; }
  [[nodiscard]] Arena& gradients() const { return *gradients_.gpu; }
  [[nodiscard]] bool is_direct(std::size_t chunk) const { return direct_[chunk]; }
  [[nodiscard]] bool is_read_on_host(std::uint32_t place) const { return gpu_.read_on_host.contains(place); }
  /// Their names, joined with '+'.
  [[nodiscard]] std::string paths() const;
  [[nodiscard]] bool is_idle() const { return !outward_.is_busy() && !inward_.is_busy(); }

  void begin();
  /// The work that the program's stream has been given writes this tensor. Any thread.
  void mark(std::uint32_t place);
  /// The same for all that are not marked. A copy thread could come too late to find the program's stream still there.
  void mark_the_rest();
  /// Of the first `marked` chunks in the table's order, how many may leave: the GPU is done with them, and their
  /// gradients lie where a link reads them. It sets about the rest, and calls WorkerTable::send_ready as they come.
  [[nodiscard]] std::uint32_t release(std::uint32_t marked);
  /// A chunk of the operation's result has arrived. This is not idle until it lies where it is read.
  void on_arrival(std::uint32_t chunk);
  /// After a cut, which leaves the weights on the host.
  awaitable<void> refresh();

 private:
  struct Twins {
    std::shared_ptr<Arena> host;
    std::shared_ptr<Arena> gpu;
    std::shared_ptr<void> pin;
  };

  awaitable<void> await_idle();
  awaitable<void> run(std::function<void()> task);
  awaitable<void> try_gpu_direct(std::string port);
  [[nodiscard]] Reach reach(Link& link);
  void take_arrivals();

  // These run on a copy thread.
  void allocate(Twins& twins, std::size_t bytes) const;
  void open_to_rdma(Twins& twins);
  void pin(Twins& twins);
  [[nodiscard]] Event& event_of(const Segment& segment) const;
  [[nodiscard]] std::uint32_t bring_out(std::uint32_t first, std::uint32_t end, bool sends);
  void bring_in(bool fetches);
  void copy_chunk(Stream& stream, Arena& to, Arena& from, std::size_t chunk) const;
  void finish_inward_copies();

  WorkerTable& table_;
  const std::vector<Chunk>& chunks_;
  GpuAccess gpu_;
  Twins weights_;
  Twins gradients_;
  std::unique_ptr<Stream> outward_stream_;
  std::unique_ptr<Stream> inward_stream_;
  std::vector<std::unique_ptr<Event>> events_;  // By tensor.
  std::unique_ptr<Event> closing_;              // Stands for the tensors that were not marked.

  // By port. They are kept, since freeing their memory would wait for the GPU.
  std::map<std::string, std::unique_ptr<GpuDirectTrial>> trials_;
  std::string why_no_rdma_;
  std::string why_no_dma_buf_;
  std::string why_peermem_;
  std::string why_not_pinned_;
  std::vector<bool> direct_;
  std::map<DevicePath, std::string> paths_;  // With why no better one was taken.
  std::map<DevicePath, std::string> logged_paths_;

  bool host_is_newer_ = false;
  std::uint32_t released_ = 0;
  std::uint32_t brought_out_ = 0;
  std::vector<std::uint32_t> arrivals_;
  std::vector<std::uint32_t> arrivals_taken_;

  CopyThread outward_;
  CopyThread inward_;
};

/// Makes the GPU's context, off the loop. Throws Error if there is no such GPU to be had.
awaitable<GpuAccess> open_gpu(Gpu gpu);

}  // namespace paceline

#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <boost/asio/awaitable.hpp>

namespace paceline {

class WorkerTable;

/// What each float of a tensor holds: itself, or two 16-bit values. Those are averaged in float32 and rounded once,
/// which needs the rule Mean under bsp, with no compression.
enum class Halves : std::uint8_t { none, bf16, fp16 };

struct TensorSpec {
  std::string name;
  std::vector<std::size_t> shape;
  /// The starting values, or empty for zeros. Rank 0's are the ones that count. Borrowed until the table is declared.
  std::span<const float> initial;
  /// Deeper tensors are pushed first. Give each its layer's number, and pushes follow back-propagation.
  std::int32_t depth = 0;
  /// Whether it travels as it is, even if the table is compressed.
  bool is_exact = false;
  /// The shape still counts floats.
  Halves halves = Halves::none;
  /// For a table on a GPU: whether this worker calls Table::weights_on_host() for it.
  bool is_read_on_host = false;
  /// In floats, if its values lie in another order than row-major. Only a Subscriber has a use for them.
  std::vector<std::size_t> strides;
};

/// Puts a table in the memory of an NVIDIA GPU. Its weights() and gradient() are then device pointers, and wherever
/// this API says that a tensor is written or read no more, it is enough that `stream` has been given the work. When an
/// operation returns, the weights are there for any stream. No call changes its thread's current GPU. Run the
/// worker's loop until it has no work, since a thread that waits for the GPU comes back to it.
struct Gpu {
  int index = 0;
  /// A cudaStream_t that lives as long as the table is used; null for the default stream.
  void* stream = nullptr;
};

struct StepResult {
  /// How many clocks the slowest worker's updates lag in the weights that were read.
  std::uint64_t staleness = 0;
  std::uint64_t bytes_pushed = 0;
  /// Chunks that a shard dropped, because they or their result were not finite.
  std::uint64_t chunks_refused = 0;
  /// Some worker has called for a cut, or a late one waits for it: come to one before the next step. In rounds, all
  /// workers are told in the same step, so such a cut changes no result.
  bool cut_due = false;
  /// The ring lost a worker in this step, so some chunks missed their update. All workers hold the same weights.
  bool incomplete = false;
  /// Chunks that the scheduler had no use for, as when they came too late for a quorum; or all of them, if this worker
  /// was a step ahead of another when their ring broke.
  std::uint64_t chunks_dropped = 0;
  /// The weights that were read are a prediction; see Consistency::look_ahead. Take a gradient there, but save or
  /// evaluate only those that a cut or pull_stored() leaves.
  bool looked_ahead = false;
};

/// A push and pull that overlaps back-propagation. Dropping one unfinished fails the job.
class Step {
 public:
  Step(Step&&) noexcept = default;
  Step& operator=(Step&&) = delete;
  ~Step();

  /// The tensor's gradient is written, and the pass reads its weights no more. Neither may be touched again until
  /// finish() returns. Any thread.
  void ready(std::size_t tensor);
  /// Like ready(), for a tensor that has no gradient in this step. If no worker has one, neither the tensor nor its
  /// optimizer state moves.
  void unused(std::size_t tensor);

  /// Pushes every tensor that was not marked, and waits for the new weights.
  [[nodiscard]] boost::asio::awaitable<StepResult> finish();

 private:
  friend class Table;
  explicit Step(std::shared_ptr<WorkerTable> table) : table_(std::move(table)) {}

  std::shared_ptr<WorkerTable> table_;
};

/// A worker's handle on a set of named tensors, which are numbered as this worker declared them. It does one operation
/// at a time, on the worker's executor. The weights change only during one, and the spans stay valid while it lives.
class Table {
 public:
  [[nodiscard]] std::span<const float> weights(std::size_t tensor) const;
  [[nodiscard]] std::span<float> gradient(std::size_t tensor) const;
  /// What an operation has read, with no further wait for a GPU. The tensor must be declared `is_read_on_host`.
  [[nodiscard]] std::span<const float> weights_on_host(std::size_t tensor) const;
  /// How a table on a GPU reaches its links: "dma-buf", "nvidia-peermem" or "staging", or several joined with '+'.
  /// Empty for a table on the host.
  [[nodiscard]] std::string gpu_path() const;

  /// The steps that this worker has finished. A cut moves it up to the job's highest.
  [[nodiscard]] std::uint64_t clock() const;
  /// The samples of all workers' pushes, as of this worker's last operation.
  [[nodiscard]] std::uint64_t samples() const;

  /// Starts a step whose gradients are means over `samples`. With 0 samples, it only moves the clock on. The report
  /// counts `computed` as a part of it, for work that was done before, such as local steps.
  [[nodiscard]] Step begin(std::uint64_t samples, std::chrono::microseconds computed = {}) const;
  /// Starts a step that pushes and reads only the tensors of one fragment, and touches no other; see
  /// Consistency::fragments. Those travel once they are ready, so a program with weights of its own can compute on
  /// until it calls finish(). The table must lie on shards.
  [[nodiscard]] Step begin_fragment(std::uint32_t fragment, std::uint64_t samples) const;
  [[nodiscard]] std::uint32_t fragment_of(std::size_t tensor) const;
  /// A whole step, in one round trip.
  [[nodiscard]] boost::asio::awaitable<StepResult> push_pull(std::uint64_t samples) const;
  /// A step that reads nothing. It returns when the push has been applied.
  [[nodiscard]] boost::asio::awaitable<StepResult> push(std::uint64_t samples) const;
  [[nodiscard]] boost::asio::awaitable<StepResult> pull() const;
  /// Reads the weights as they are stored, with no look-ahead and no codec. It waits for no other worker.
  [[nodiscard]] boost::asio::awaitable<StepResult> pull_stored() const;
  /// While it is set, this worker reads no prediction, and its pushes are no part of one. Any thread.
  void skip_look_ahead(bool skips) const;
  /// Until the next cut, pushes these tensors first, in this order, instead of by depth. It changes no bit, and nothing
  /// on a ring. In rounds, all workers must make the same call between the same two steps, or they may wait for each
  /// other until the timeout.
  void set_push_order(std::span<const std::size_t> tensors) const;

 private:
  friend class Worker;
  friend class WorkerRole;
  explicit Table(std::shared_ptr<WorkerTable> table) : table_(std::move(table)) {}

  std::shared_ptr<WorkerTable> table_;
};

}  // namespace paceline

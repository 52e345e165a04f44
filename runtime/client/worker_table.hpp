#pragma once

#include <algorithm>
#include <atomic>
#include <set>

#include <paceline/table.hpp>

#include "runtime/client/chunk_order.hpp"
#include "runtime/client/declared_table.hpp"
#include "runtime/client/route.hpp"
#include "runtime/partition/dense_partition.hpp"
#include "runtime/wire/chunk_message.hpp"
#include "transport/loop/handler_memory.hpp"

namespace paceline {

class GossipRoute;
class GpuCopy;
class GpuDevice;
class Stream;
class WorkerCodec;

/// The GPU that a table lies on, and the program's stream there. Both are null for a table on the host.
struct GpuAccess {
  std::shared_ptr<GpuDevice> device;
  std::shared_ptr<Stream> stream;
  std::set<std::uint32_t> read_on_host;  ///< Tensors, by their places in the spec.
};

/// A worker's copy of a dense table, and the one operation that it has under way, whose chunks it hands to its route in
/// order as they become ready. Worker's executor only, except where said.
class WorkerTable final : public DeclaredTable {
 public:
  enum class Mark : std::uint8_t { none, ready, unused };

  /// `declared` gives, for each tensor as the user numbered them, its place in the spec.
  WorkerTable(WorkerRole& role, std::size_t index, TableSpec spec, std::vector<std::uint32_t> declared, GpuAccess gpu);
  ~WorkerTable() override;

  [[nodiscard]] bool on_ring() const { return spec_.plan.consistency.on_ring; }
  [[nodiscard]] bool gossips() const { return paceline::gossips(spec_.plan.consistency); }
  /// Null unless it is open and gossips.
  [[nodiscard]] GossipRoute* gossip_route() const { return gossip_route_; }
  [[nodiscard]] const Layout& layout() const { return layout_; }
  /// A user's number for a tensor, as a place in the spec. Any thread.
  [[nodiscard]] std::uint32_t place_of(std::size_t tensor) const;
  /// On the host. For a table on a GPU, they are current only at a cut.
  [[nodiscard]] std::span<float> all_weights() const { return {weights_->floats(), layout_.bytes / sizeof(float)}; }
  [[nodiscard]] std::span<float> users_weights(std::uint32_t place) const;
  [[nodiscard]] std::span<float> users_gradient(std::uint32_t place) const;
  [[nodiscard]] std::span<float> weights_on_host(std::uint32_t place) const;
  [[nodiscard]] std::string gpu_path() const;
  /// Its share of a ring's chunks, or a compressed table's residual.
  [[nodiscard]] const std::shared_ptr<DensePartition>& dense_partition() const { return partition_; }
  /// Of the share of the member before it, or null.
  [[nodiscard]] const std::shared_ptr<DensePartition>& backup() const { return backup_; }
  [[nodiscard]] std::vector<std::shared_ptr<Partition>> partitions() const override;
  /// The members that the open ring was made for.
  [[nodiscard]] const std::vector<Identity>& ring() const { return ring_; }

  /// Gives the program its tensors, if it has none yet.
  awaitable<void> allocate();
  /// Does that, and makes its route, for the members of the view.
  awaitable<void> open();
  [[nodiscard]] bool is_open() const { return route_ != nullptr; }
  /// Once no link writes to them.
  awaitable<std::shared_ptr<Arena>> copy_weights();

  /// Drops its route, and has `weights`, if there are any, in memory that no peer has seen. A ring's links must have
  /// ended, and its partitions go on with that copy.
  awaitable<void> close(std::shared_ptr<Arena> weights);
  /// At the end of a cut, brings the weights to where the program reads them.
  awaitable<void> show_weights();
  /// If it is new to it. It must then be closed.
  void take_plan(const Replan& replan);
  void on_message(Peer& peer, const Header& header, Lease lease) override;
  void on_ring_broken();
  void on_shard_lost(std::uint32_t owner, bool may_still_write) override;
  void on_shard_linked(std::uint32_t owner) override;

  [[nodiscard]] Activity activity() const override;
  [[nodiscard]] bool waits_for_gpu() const;
  void add_to(CopyStatus& status) const;

  /// Versions count afresh from here.
  void set_clock(Clock clock) override {
    clock_ = clock;
    lowest_read_ = 0;
  }
  /// Any thread.
  void skip_look_ahead(bool skips) { skips_look_ahead_ = skips; }
  /// By the user's numbers. It lasts for this epoch, so that a newcomer need not be told.
  void set_push_order(std::span<const std::size_t> tensors);

  void begin(Operation operation, std::uint64_t samples = 0);
  /// A step that leaves every tensor outside the fragment alone.
  void begin_fragment(std::uint32_t fragment, std::uint64_t samples);
  /// Has the event log say that the operation began so much earlier.
  void backdate(std::chrono::microseconds time) { began_ -= std::clamp(time, {}, began_); }
  /// Any thread.
  void mark(std::uint32_t place, Mark mark);
  /// Sends what is left, and waits until every chunk is done and no link reads our memory.
  /// If the ring breaks, it has it formed again. It holds `owner` meanwhile, and first begins `operation` if there is
  /// one: a further coroutine for either would be allocated in every step.
  awaitable<StepResult> finish(std::shared_ptr<void> owner, std::optional<Operation> operation = {},
                               std::uint64_t samples = 0);
  /// Reads the stored weights at a barrier. Throws PeerLost if the ring breaks.
  awaitable<void> fetch();

  // The rest is for the route.

  /// The operation does not end before each of these is done.
  struct Transfer final : Done {
    void on_done(bool /*sent*/) override { table->count_down(); }
    WorkerTable* table = nullptr;
  };

  [[nodiscard]] const ChunkRequest& request() const { return request_; }
  /// Otherwise the operation only moves the chunk's clock on.
  [[nodiscard]] bool covers(std::uint32_t chunk) const {
    return !fragment_ || layout_.chunks[chunk].fragment == *fragment_;
  }
  [[nodiscard]] const ChunkOrder& order() const { return order_; }
  /// Null unless the table is compressed.
  [[nodiscard]] WorkerCodec* codec() const { return codec_.get(); }
  [[nodiscard]] LocalSpan chunk_weights(std::size_t chunk) const { return chunk_of(*weights_, chunk); }
  [[nodiscard]] LocalSpan chunk_gradient(std::size_t chunk) const;
  [[nodiscard]] bool is_on_gpu() const { return gpu_ != nullptr; }
  [[nodiscard]] Arena& host_landing() const;

  /// These two let a peer put, and tell it where. A shard puts straight into a GPU if it can.
  void expose(Peer& peer, Arena& arena);
  void expose_weights(Peer& shard, std::uint32_t owner);
  void prepare_to_send(Peer& peer);

  void lend(Peer& peer, const auto& message, LocalSpan payload, Transfer& transfer) {
    peer.link().lend(Header::of(lane_of_table(index_), message), payload, count_up(transfer, payload));
  }
  void put(Peer& peer, const auto& message, LocalSpan payload, RemoteSpan target, Transfer& transfer) {
    peer.link().put(Header::of(lane_of_table(index_), message), payload, target, count_up(transfer, payload));
  }
  struct Outcome {
    std::uint64_t position = 0;  ///< The samples of all workers that the chunk has seen.
    std::uint64_t staleness = 0;
    bool refused = false;
    bool cut_due = false;
    bool dropped = false;
    std::optional<std::uint32_t> version;  ///< That was read.
    bool looks_ahead = false;
  };
  /// The chunk's weights have been overwritten, by a put or by this worker.
  void chunk_changed(std::uint32_t chunk);
  void chunk_done(std::uint32_t chunk, const Outcome& outcome);
  /// These two are for transfers that the operation does not own.
  void count_bytes(std::uint64_t bytes) { result_.bytes_pushed += bytes; }
  void note_progress();

 private:
  friend class GpuCopy;

  [[nodiscard]] std::shared_ptr<DensePartition> own(const std::shared_ptr<Arena>& arena, std::uint32_t owner,
                                                    const std::string& slot);
  awaitable<void> link_through_host(std::uint32_t owner);
  awaitable<void> reopen();
  [[nodiscard]] bool is_marked(std::uint32_t place) const { return marks_[place].load() != Mark::none; }
  [[nodiscard]] std::span<float> part(Arena& arena, std::uint32_t place) const;
  [[nodiscard]] LocalSpan chunk_of(Arena& arena, std::size_t chunk) const;
  [[nodiscard]] bool is_marked(const Chunk& chunk) const;
  [[nodiscard]] std::uint64_t used_segments(const Chunk& chunk) const;
  [[nodiscard]] bool is_cut_short() const;
  void arrange_chunks();
  void send_ready();
  [[nodiscard]] bool is_over() const { return (unfinished_ == 0 || is_cut_short()) && !waits_for_gpu(); }
  void send_rest();
  awaitable<void> await_progress();
  awaitable<void> see_through(ChunkRequest step);
  void record_step(const ChunkRequest& step, std::chrono::microseconds began, std::chrono::microseconds computed);
  [[nodiscard]] bool conclude();
  Done& count_up(Transfer& transfer, LocalSpan payload);
  void count_down();

  std::vector<std::uint32_t> declared_;
  Layout layout_;
  std::shared_ptr<Arena> weights_;
  std::shared_ptr<Arena> gradients_;
  std::unique_ptr<WorkerCodec> codec_;
  std::shared_ptr<DensePartition> partition_;
  std::shared_ptr<DensePartition> backup_;
  std::vector<std::shared_ptr<WeightsInPlace>> ring_stores_;
  std::vector<Identity> ring_;
  std::unique_ptr<Route> route_;
  GossipRoute* gossip_route_ = nullptr;  // The same.
  Epoch planned_in_;
  std::uint32_t lowest_read_ = 0;  // Of any chunk, in the last operation that read.
  bool has_read_ = false;
  std::atomic<bool> skips_look_ahead_ = false;

  std::vector<std::uint32_t> push_order_;  // Of places in the spec. Empty for the default.
  Epoch ordered_in_;
  ChunkOrder order_;

  bool finishing_ = false;
  bool progressed_ = false;
  ChunkRequest request_;
  std::optional<std::uint32_t> fragment_;
  std::uint32_t marked_chunks_ = 0;  // These two count turns of the order.
  std::uint32_t ready_chunks_ = 0;
  std::size_t unfinished_ = 0;  // Chunks and transfers.
  std::size_t chunks_done_ = 0;
  StepResult result_;
  std::chrono::microseconds began_{};
  std::chrono::microseconds gpu_ended_{};
  std::vector<std::chrono::microseconds> ready_at_;  // By chunk, for the trace.

  std::vector<std::atomic<Mark>> marks_;
  std::atomic<bool> doorbell_rung_ = false;
  HandlerMemory doorbell_{};
  std::unique_ptr<GpuCopy> gpu_;  // Null for a table on the host.
};

}  // namespace paceline

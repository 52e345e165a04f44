#pragma once

#include <deque>

#include <boost/circular_buffer.hpp>

#include "runtime/consistency/scheduler.hpp"
#include "runtime/partition/chunk_store.hpp"
#include "runtime/partition/corrector.hpp"
#include "runtime/partition/dense_partition.hpp"
#include "runtime/partition/look_ahead.hpp"
#include "runtime/partition/shard_codec.hpp"
#include "runtime/server/served_table.hpp"
#include "runtime/wire/chunk_message.hpp"
#include "runtime/wire/role.hpp"

namespace paceline {

/// A partition of a dense table. It takes requests, does what each chunk's scheduler decides, and sends the replies
/// once its backup has every update of the chunk. It allocates only at a view, and to make a new backup.
class ShardTable final : public ServedTable {
 public:
  ShardTable(Role& role, BackupWriter& backup, std::size_t index, const TableSpec& spec, std::uint32_t owner,
             std::uint32_t owners);

  /// Between drain() and on_view(). It starts with no state of the rule, and returns the partition that it had.
  std::shared_ptr<DensePartition> take_plan(const Plan& plan);

  [[nodiscard]] std::shared_ptr<Partition> partition() const override { return partition_; }
  void set_samples(std::uint64_t samples) override;
  void drain(const View& next) override;
  void on_view(const View& view) override;
  void expect_records(Peer& primary) override;
  void follow(const Record::Body& record) override;
  void follow(std::span<const std::byte> payload) override;
  void take_over() override;
  [[nodiscard]] std::span<const float> read(Rank worker, const BackupRead& wanted) const override;
  void attach(Peer& worker, RemoteSpan weights) override;
  void on_request(Rank worker, const Header& header, Lease payload) override;
  void on_rest(Rank worker) override;
  void on_link_lost(Rank worker) override;
  void on_departure(Rank worker) override;
  void on_progress() override;
  void begin_copy() override;
  bool copy_more() override;
  [[nodiscard]] Captures& captures() override { return captures_; }

 private:
  /// A worker has at most one for each chunk.
  struct Request {
    enum class Stage : std::uint8_t { none, waiting, due };

    Stage stage = Stage::none;
    ChunkRequest message;
    Lease payload;
    float peak = 0;
    bool applied = false;
    bool refused = false;
    bool dropped = false;
    // Of the last push that was ruled on, in case that comes again.
    std::uint8_t was_refused = 0;
    std::uint8_t was_dropped = 0;
  };
  struct ChunkState {
    ChunkId id;
    Scheduler scheduler;
    std::vector<Request> requests;  // By rank.
    std::uint64_t samples = 0;
    bool cut_due = false;
    bool unsettled = false;
    bool is_blocked = false;   // For want of a free record.
    std::uint64_t record = 0;  // Its last.
  };
  struct Outgoing final : Done {
    void on_done(bool sent) override;

    ShardTable* table = nullptr;
    LocalSpan memory;
    bool is_abandoned = false;
  };
  struct Reply final : Done {
    void on_done(bool sent) override;

    ShardTable* table = nullptr;
    Rank worker;
    std::optional<ChunkStore::Buffer> pinned;
  };
  struct Reader {
    Peer* peer = nullptr;
    RemoteSpan weights;
    // Its replies are few, so that a reader that stops pins little. The chunks that wait for one are not pinned yet.
    std::vector<Reply> replies;
    boost::circular_buffer<std::uint32_t> due;
    std::size_t unanswered = 0;
    std::optional<Clock> last_warned;
  };

  void grow(const View& view);
  void restart_reads(bool have_read);
  void release(Rank worker);
  [[nodiscard]] std::uint32_t checked_chunk(Rank worker, const ChunkRequest& request, const Lease& payload) const;
  [[nodiscard]] const float* gradient_of(std::uint32_t chunk, Rank worker);
  void take_push(std::uint32_t chunk, Rank worker);
  void refuse(std::uint32_t chunk, Rank worker, std::string_view why);
  void unsettle(std::uint32_t chunk);
  void settle();
  void settle(std::uint32_t chunk);
  [[nodiscard]] static bool lacks_a_sum(const ChunkState& state, const Ruling& ruling);
  void carry_out(std::uint32_t chunk, const Ruling& ruling, Outgoing* record);
  void send_due(Rank worker);
  [[nodiscard]] bool looks_ahead(std::uint32_t chunk, Rank worker) const;
  /// Returns false if the update would overflow.
  [[nodiscard]] bool execute(std::uint32_t chunk, Ruling::Action action, std::span<const Contribution> parts,
                             Occasion occasion);
  [[nodiscard]] std::size_t read_weights(std::uint32_t chunk, Reply& reply, ChunkReply& message);
  void answer(std::uint32_t chunk, Reply& reply);

  [[nodiscard]] std::size_t record_bytes() const;
  [[nodiscard]] bool is_logged(std::uint32_t chunk) const;
  void make_records();
  [[nodiscard]] Outgoing* free_record();
  [[nodiscard]] Contribution stage(std::uint32_t chunk, Outgoing& record);
  [[nodiscard]] ChunkProgress progress_of(std::uint32_t chunk) const;
  [[nodiscard]] LastPush last_push(std::uint32_t chunk, Rank worker) const;
  void pack_codes(std::uint32_t chunk, std::byte* to, DecidedUpdate& update);
  [[nodiscard]] const float* unpack_codes(std::uint32_t chunk, std::span<const std::byte> codes);
  void send_record(std::uint32_t chunk, const Ruling& ruling, std::span<const Contribution> push,
                   const Occasion& occasion, Outgoing& record);
  void follow(std::uint32_t chunk, const ChunkProgress& progress);
  void follow(std::uint32_t chunk, const LastPush& last);

  Role& role_;
  BackupWriter& backup_;
  std::size_t index_;
  TableSpec spec_;
  std::vector<std::uint32_t> own_index_;  // By ChunkId.
  Layout layout_;                         // With only our chunks.
  const std::vector<Chunk>& chunks_ = layout_.chunks;
  std::shared_ptr<ChunkStore> store_;
  std::shared_ptr<DensePartition> partition_;
  std::unique_ptr<Corrector> corrector_;
  std::unique_ptr<ShardCodec> codec_;      // Null unless the table is compressed.
  std::unique_ptr<LookAhead> look_ahead_;  // Null where reads are of the stored weights.
  std::vector<float> prediction_;          // Of one chunk, on its way into the codec.
  std::vector<float> unpacked_;            // With a codec: the gradient of one record.

  std::vector<ChunkState> states_;
  Captures captures_{Captures::Source()};
  std::deque<Reader> readers_;  // By rank. A reply must stay where it is.
  std::vector<std::uint32_t> unsettled_;
  std::vector<Contribution> parts_;
  Epoch epoch_;
  Clock view_clock_;
  std::vector<Rank> members_;

  bool is_primary_ = false;
  bool is_draining_ = false;  // The backup does the same by itself.
  std::uint32_t copied_chunks_ = 0;
  std::shared_ptr<Arena> records_;
  std::shared_ptr<Arena> last_records_;  // The last backup's link may not have given them back yet.
  std::vector<Outgoing> outgoing_;
  boost::circular_buffer<std::uint32_t> blocked_;
};

}  // namespace paceline

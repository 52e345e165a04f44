#include <algorithm>

#include "runtime/client/worker_role.hpp"
#include "runtime/partition/worker_codec.hpp"

namespace paceline {
namespace {

// One request for each chunk, lent to its primary, which answers with one put. A request that a lost primary has not
// answered is sent to the next.
class ShardRoute final : public Route, private HostReducer::Shards {
 public:
  explicit ShardRoute(WorkerTable& table)
      : table_(table),
        codec_(table.codec()),
        shards_(table.role().shards().size()),
        chunks_(table.layout().chunks),
        requests_(chunks_.size()) {}

  awaitable<void> open() override {
    for (std::uint32_t owner = 0; owner < shards_.size(); ++owner) {
      shards_[owner] = table_.role().shards()[owner];
      if (shards_[owner] == nullptr) continue;
      table_.expose_weights(*shards_[owner], owner);
      table_.prepare_to_send(*shards_[owner]);
    }
    co_return;
  }

  void begin() override {
    reducer_ = &table_.role().host_reducer(table_);
    if (!reducer_->begin(*this)) reducer_ = nullptr;
  }

  void on_ready(std::uint32_t chunk, std::uint64_t used) override {
    if (reducer_ != nullptr) return reducer_->on_ready(chunk, used);
    ChunkRequest message = table_.request();
    message.used = used;
    if (!table_.covers(chunk)) message.operation = Operation::push;
    request(chunk, message, table_.chunk_gradient(chunk));
  }

  void on_message(Peer& peer, const Header& header, Lease lease) override {
    const auto reply = header.as<ChunkReply>();
    const auto chunk = reply.chunk.value;
    const auto bytes = lease.bytes().size();
    const bool is_coded = reply.form != ChunkReply::Form::whole;
    if (chunk >= chunks_.size() || shards_[chunks_[chunk].owner] != &peer || reply.epoch != table_.request().epoch ||
        (is_coded ? codec_ == nullptr : bytes != 0 && bytes != chunks_[chunk].bytes()) ||
        !std::exchange(requests_[chunk].unanswered, false)) {
      throw out_of_turn();
    }
    if (codec_ != nullptr) {
      const bool is_base = !fetches() || table_.spec().plan.consistency.in_rounds;
      codec_->take(chunks_[chunk], is_base, reply, lease.bytes(), floats_in(table_.chunk_weights(chunk)));
      // The rest of a refused push would have the next ones refused too.
      if (reply.refused != 0 && requests_[chunk].code) codec_->drop_residual(chunks_[chunk]);
    }
    const bool has_read = bytes != 0 || is_coded;
    if (codec_ == nullptr && bytes != 0 && landings_.contains(chunks_[chunk].owner)) {
      landed_[landings_[chunks_[chunk].owner]].chunks.push_back(chunk);
    } else if (has_read || fetches()) {
      table_.chunk_changed(chunk);
    }
    const WorkerTable::Outcome outcome{
        reply.position,        reply.staleness,    reply.refused != 0,
        reply.cut_due != 0,    reply.dropped != 0, has_read && !fetches() ? std::optional(reply.version) : std::nullopt,
        reply.looks_ahead != 0};
    if (reducer_ == nullptr) return table_.chunk_done(chunk, outcome);
    reducer_->on_reply(chunk, outcome, bytes != 0 ? lease.bytes() : table_.chunk_weights(chunk).view());
  }

  // It puts only to answer a request.
  void on_shard_lost(std::uint32_t owner, bool may_still_write) override {
    shards_[owner] = nullptr;
    for (std::uint32_t chunk = 0; may_still_write && chunk < chunks_.size(); ++chunk)
      is_unsafe_ |= chunks_[chunk].owner == owner && requests_[chunk].unanswered;
  }

  void on_shard_linked(std::uint32_t owner) override {
    Peer* shard = table_.role().shards()[owner];
    if (shard == nullptr || std::exchange(shards_[owner], shard) == shard) return;
    must_reopen_ |= is_unsafe_ || table_.is_on_gpu();
    if (is_unsafe_) {
      landings_[owner] = landed_.size();
      landed_.push_back({Arena::allocate(table_.layout().bytes, Sharing::write)});
    }
    table_.expose(*shard, is_unsafe_ ? *landed_.back().arena : table_.host_landing());
    table_.prepare_to_send(*shard);
    for (std::uint32_t turn = 0; turn < chunks_.size(); ++turn) {
      const auto chunk = table_.order()[turn];
      if (chunks_[chunk].owner == owner && requests_[chunk].unanswered) send(chunk);
    }
  }

  [[nodiscard]] const std::vector<Landed>* must_reopen() const override { return must_reopen_ ? &landed_ : nullptr; }

  [[nodiscard]] std::string awaited() const override {
    const auto open = [](const Request& request) { return request.unanswered || request.transfer.notes.busy; };
    const auto first = static_cast<std::size_t>(std::ranges::find_if(requests_, open) - requests_.begin());
    return table_.role().name_of_owner(chunks_[first % chunks_.size()].owner);
  }

 private:
  struct Request {
    WorkerTable::Transfer transfer;
    WorkerTable::Transfer late_pull;  // It may follow an answer before the link has given the first back.
    bool unanswered = false;
    ChunkRequest message;
    std::optional<LocalSpan> code;
  };

  static float* floats_in(LocalSpan span) { return reinterpret_cast<float*>(span.data); }

  void request(std::uint32_t chunk, const ChunkRequest& message, LocalSpan gradient) override {
    Request& request = requests_[chunk];
    request.message = message;
    request.message.chunk = ChunkId{chunk};
    request.code = codec_ != nullptr && message.used != 0
                       ? codec_->encode(chunks_[chunk], message.used, floats_in(gradient))
                       : std::nullopt;
    request.message.is_coded = request.code ? 1 : 0;
    request.unanswered = true;
    send(chunk);
  }

  void send(std::uint32_t chunk) {
    Peer* shard = shards_[chunks_[chunk].owner];
    if (shard == nullptr) return;
    Request& request = requests_[chunk];
    LocalSpan gradient = request.message.is_sum != 0 ? reducer_->sum_of(chunk) : table_.chunk_gradient(chunk);
    if (request.message.used == 0) gradient = {};
    // A code or a sum takes a while to make, and the one before should be on its way meanwhile.
    if (chunks_.size() > shards_.size() && codec_ == nullptr && reducer_ == nullptr) shard->link().cork();
    table_.lend(*shard, request.message, request.code.value_or(gradient),
                request.message.clock == table_.request().clock ? request.transfer : request.late_pull);
    request.message.is_resent = 1;
  }

  // Where a fetch brings nothing, our own copy is its answer.
  [[nodiscard]] bool fetches() const { return table_.request().operation == Operation::fetch; }

  WorkerTable& table_;
  WorkerCodec* codec_;
  HostReducer* reducer_ = nullptr;  // If the operation goes through it.
  std::vector<Peer*> shards_;       // Null until the primary has been told where to put.
  const std::vector<Chunk>& chunks_;
  std::vector<Request> requests_;
  bool is_unsafe_ = false;  // A lost primary may yet write to the weights.
  bool must_reopen_ = false;
  std::map<std::uint32_t, std::size_t> landings_;  // By owner, its place in the next.
  std::vector<Landed> landed_;
};

}  // namespace

std::unique_ptr<Route> make_shard_route(WorkerTable& table) { return std::make_unique<ShardRoute>(table); }

}  // namespace paceline

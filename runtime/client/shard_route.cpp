#include <algorithm>

#include "runtime/client/worker_role.hpp"
#include "runtime/partition/worker_codec.hpp"

namespace paceline {
namespace {

// One request for each chunk, lent to its shard, which answers with one put.
class ShardRoute final : public Route {
 public:
  explicit ShardRoute(WorkerTable& table)
      : table_(table),
        codec_(table.codec()),
        shards_(table.role().shards()),
        chunks_(table.layout().chunks),
        requests_(chunks_.size()) {}

  awaitable<void> open() override {
    for (Peer* shard : shards_) {
      if (shard == nullptr) continue;
      table_.expose_weights(*shard);
      table_.prepare_to_send(*shard);
    }
    co_return;
  }

  void begin() override {}

  void on_ready(std::uint32_t chunk, std::uint64_t used) override {
    if (shards_[chunks_[chunk].owner] == nullptr) return do_without(chunk);
    ChunkRequest request = table_.request();
    request.chunk = ChunkId{chunk};
    request.used = used;
    const LocalSpan payload = payload_of(chunk, request);
    requests_[chunk].unanswered = true;
    requests_[chunk].is_coded = request.is_coded != 0;
    table_.lend(*shards_[chunks_[chunk].owner], request, payload, requests_[chunk].transfer);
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
      codec_->take(chunks_[chunk], table_.request(), reply, lease.bytes(), floats_in(table_.chunk_weights(chunk)));
      // The rest of a refused push would have the next ones refused too.
      if (reply.refused != 0 && requests_[chunk].is_coded) codec_->drop_residual(chunks_[chunk]);
    }
    const bool has_read = bytes != 0 || is_coded;
    if (has_read || fetches()) table_.chunk_changed(chunk);
    table_.chunk_done(
        chunk, {reply.position, reply.staleness, reply.refused != 0, reply.cut_due != 0, reply.dropped != 0,
                has_read && !fetches() ? std::optional(reply.version) : std::nullopt, false, reply.looks_ahead != 0});
  }

  void on_shard_lost() override {
    for (std::uint32_t chunk = 0; chunk < chunks_.size(); ++chunk) {
      if (shards_[chunks_[chunk].owner] == nullptr && std::exchange(requests_[chunk].unanswered, false))
        do_without(chunk);
    }
  }

  [[nodiscard]] std::string awaited() const override {
    const auto open = [](const Request& request) { return request.unanswered || request.transfer.notes.busy; };
    const auto first = static_cast<std::size_t>(std::ranges::find_if(requests_, open) - requests_.begin());
    const Peer* shard = shards_[chunks_[first % chunks_.size()].owner];
    return shard != nullptr ? shard->name() : "a shard that is lost";
  }

 private:
  struct Request {
    WorkerTable::Transfer transfer;
    bool unanswered = false;
    bool is_coded = false;
  };

  static float* floats_in(LocalSpan span) { return reinterpret_cast<float*>(span.data); }

  LocalSpan payload_of(std::uint32_t chunk, ChunkRequest& request) {
    if (request.used == 0) return {};
    const LocalSpan gradient = table_.chunk_gradient(chunk);
    const auto code =
        codec_ != nullptr ? codec_->encode(chunks_[chunk], request.used, floats_in(gradient)) : std::nullopt;
    request.is_coded = code ? 1 : 0;
    return code.value_or(gradient);
  }

  // Where a fetch brings nothing, our own copy is its answer.
  [[nodiscard]] bool fetches() const { return table_.request().operation == Operation::fetch; }

  void do_without(std::uint32_t chunk) {
    if (fetches()) table_.chunk_changed(chunk);
    table_.chunk_done(chunk, {.cut_due = true, .missed = true});
  }

  WorkerTable& table_;
  WorkerCodec* codec_;
  const std::vector<Peer*>& shards_;
  const std::vector<Chunk>& chunks_;
  std::vector<Request> requests_;
};

}  // namespace

std::unique_ptr<Route> make_shard_route(WorkerTable& table) { return std::make_unique<ShardRoute>(table); }

}  // namespace paceline

// How a shard answers the requests that are due: what it reads for each, and the put that carries it.

#include <algorithm>

#include "runtime/server/shard_table.hpp"

namespace paceline {

void ShardTable::send_due(Rank worker) {
  Reader& reader = readers_[worker.value];
  for (Reply& reply : reader.replies) {
    // Whatever a worker has seen, the backup has.
    if (reader.due.empty() || !backup_.has(states_[reader.due.front()].record)) return;
    if (reply.notes.busy) continue;
    answer(reader.due.front(), reply);
    reader.due.pop_front();
  }
}

// Pins the payload, and returns its size. A prediction or a code is made in a spare.
std::size_t ShardTable::read_weights(std::uint32_t chunk, Reply& reply, ChunkReply& message) {
  const auto spare = store_->pin_spare();
  reply.pinned = spare;
  const float* weights = store_->weights(chunk);
  float* prediction = codec_ ? prediction_.data() : store_->floats(spare);
  if (looks_ahead(chunk, reply.worker) && look_ahead_->predict(chunk, members_.size(), weights, prediction)) {
    weights = prediction;
    message.looks_ahead = 1;
  }
  corrector_->on_read(chunk, reply.worker, weights, states_[chunk].scheduler.highest_clock());
  if (codec_) {
    const auto bytes = codec_->answer(reply.worker, chunk, weights, message, store_->span(spare, 0).data);
    if (message.form != ChunkReply::Form::whole) return bytes;
  }
  if (message.looks_ahead == 0) {
    store_->unpin(spare);
    reply.pinned = store_->pin(chunk);
  } else if (codec_) {
    std::copy_n(prediction, chunks_[chunk].count, store_->floats(spare));
  }
  return chunks_[chunk].bytes();
}

void ShardTable::answer(std::uint32_t chunk, Reply& reply) {
  ChunkState& state = states_[chunk];
  Request& request = state.requests[reply.worker.value];
  ChunkReply message{.epoch = epoch_,
                     .chunk = state.id,
                     .position = state.samples,
                     .refused = request.refused ? std::uint16_t{1} : std::uint16_t{0},
                     .cut_due = state.cut_due ? 1U : 0U,
                     .dropped = request.dropped ? std::uint16_t{1} : std::uint16_t{0},
                     .version = state.scheduler.version()};
  const auto operation = request.message.operation;
  std::size_t bytes = 0;
  const bool fetches = operation == Operation::fetch && partition_->updater().stores();  // An old mean is of no use.
  if (fetches && codec_ && spec_.plan.consistency.in_rounds) {  // The codes lead to the stored bits.
    bytes = read_weights(chunk, reply, message);
  } else if (fetches) {
    reply.pinned = store_->pin(chunk);
    bytes = chunks_[chunk].bytes();
  } else if ((operation == Operation::push_pull || operation == Operation::pull) &&
             // The last primary may have left the worker's copy old, or torn.
             (request.message.is_resent != 0 || !state.scheduler.is_too_new_for(reply.worker))) {
    message.staleness = state.scheduler.on_read(reply.worker);
    bytes = read_weights(chunk, reply, message);
    unsettle(chunk);
  }
  request.stage = Request::Stage::none;
  request.payload.drop();

  Reader& reader = readers_[reply.worker.value];
  --reader.unanswered;
  const LocalSpan payload = reply.pinned ? store_->span(*reply.pinned, bytes) : LocalSpan{};
  bytes_out_ += payload.bytes;
  reader.peer->link().put(Header::of(lane_of_table(index_), message), payload,
                          reader.weights.subspan(chunks_[chunk].offset_bytes(), payload.bytes), reply);
}

void ShardTable::Reply::on_done(bool sent) {
  if (pinned) table->store_->unpin(*pinned);
  pinned.reset();
  if (!sent) return;
  table->send_due(worker);
  table->settle();
}

}  // namespace paceline

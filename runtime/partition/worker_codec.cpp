#include "runtime/partition/worker_codec.hpp"

#include <algorithm>

namespace paceline {

WorkerCodec::WorkerCodec(const TableSpec& spec, std::size_t table_bytes)
    : pushes_(spec, ChunkCodec::Direction::push),
      pulls_(spec, ChunkCodec::Direction::pull),
      residual_(Arena::allocate(table_bytes, Sharing::none)),
      outgoing_(Arena::allocate(table_bytes, Sharing::read)),
      landing_(Arena::allocate(table_bytes, Sharing::write)),
      held_(Arena::allocate(table_bytes, Sharing::none)) {}

std::optional<LocalSpan> WorkerCodec::encode(const Chunk& chunk, std::uint64_t used, const float* gradient) {
  if (!ChunkCodec::can_carry(chunk, used, gradient)) return std::nullopt;
  const LocalSpan payload = outgoing_->span().subspan(chunk.offset_bytes(), pushes_.payload_bytes(chunk, used));
  pushes_.encode(chunk, used, gradient, nullptr, residual_->floats() + chunk.offset, payload.data);
  return payload;
}

void WorkerCodec::take(const Chunk& chunk, const ChunkRequest& request, const ChunkReply& reply,
                       std::span<const std::byte> payload, float* weights) {
  float* held = held_->floats() + chunk.offset;
  if (reply.form != ChunkReply::Form::whole) {
    if (!pulls_.decode(chunk, reply.used, payload, held, reply.form == ChunkReply::Form::change)) {
      throw running_error("it sent a malformed chunk");
    }
    std::copy_n(held, chunk.count, weights);
  } else {
    std::ranges::copy(payload, reinterpret_cast<std::byte*>(weights));
    if (request.operation != Operation::fetch) std::ranges::copy(payload, reinterpret_cast<std::byte*>(held));
  }
}

}  // namespace paceline

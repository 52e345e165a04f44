#pragma once

#include <algorithm>

#include "runtime/partition/chunk_codec.hpp"
#include "runtime/wire/chunk_message.hpp"

namespace paceline {

/// A worker's side of a compressed table: the residual of its pushes, and the weights that the shards know it to hold.
/// Those are apart from the program's, which an optimizer may change in place. It outlives the table's routes.
class WorkerCodec {
 public:
  WorkerCodec(const TableSpec& spec, std::size_t table_bytes)
      : pushes_(spec, ChunkCodec::Direction::push),
        pulls_(spec, ChunkCodec::Direction::pull),
        residual_(Arena::allocate(table_bytes, Sharing::none)),
        outgoing_(Arena::allocate(table_bytes, Sharing::read)),
        landing_(Arena::allocate(table_bytes, Sharing::write)),
        held_(Arena::allocate(table_bytes, Sharing::none)) {}

  /// Where every answer is put, at its chunk's offset.
  [[nodiscard]] Arena& landing() const { return *landing_; }
  [[nodiscard]] Arena& outgoing() const { return *outgoing_; }
  [[nodiscard]] const std::shared_ptr<Arena>& residual() const { return residual_; }

  /// Nothing if the gradient is to travel as it is, which leaves the residual alone.
  [[nodiscard]] std::optional<LocalSpan> encode(const Chunk& chunk, std::uint64_t used, const float* gradient) {
    if (!ChunkCodec::can_carry(chunk, used, gradient)) return std::nullopt;
    const LocalSpan payload = outgoing_->span().subspan(chunk.offset_bytes(), pushes_.payload_bytes(chunk, used));
    pushes_.encode(chunk, used, gradient, nullptr, residual_->floats() + chunk.offset, payload.data);
    return payload;
  }

  void drop_residual(const Chunk& chunk) { std::fill_n(residual_->floats() + chunk.offset, chunk.count, 0); }

  /// Takes an answer out of the landing place. Unless it `is_base`, later codes do not start from it. Throws Error if
  /// it is malformed.
  void take(const Chunk& chunk, bool is_base, const ChunkReply& reply, std::span<const std::byte> payload,
            float* weights) {
    float* held = held_->floats() + chunk.offset;
    if (reply.form != ChunkReply::Form::whole) {
      if (!pulls_.decode(chunk, reply.used, payload, held, reply.form == ChunkReply::Form::change)) {
        throw running_error("it sent a malformed chunk");
      }
      std::copy_n(held, chunk.count, weights);
    } else {
      std::ranges::copy(payload, reinterpret_cast<std::byte*>(weights));
      if (is_base) std::ranges::copy(payload, reinterpret_cast<std::byte*>(held));
    }
  }

 private:
  ChunkCodec pushes_;
  ChunkCodec pulls_;
  std::shared_ptr<Arena> residual_;
  std::shared_ptr<Arena> outgoing_;
  std::shared_ptr<Arena> landing_;
  std::shared_ptr<Arena> held_;
};

}  // namespace paceline

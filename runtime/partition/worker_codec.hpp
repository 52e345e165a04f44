#pragma once

#include "runtime/partition/chunk_codec.hpp"
#include "runtime/wire/chunk_message.hpp"

namespace paceline {

/// A worker's side of a compressed table: the residual of its pushes, and the weights that the shards know it to hold.
/// Those are apart from the program's, which an optimizer may change in place. It outlives the table's routes.
class WorkerCodec {
 public:
  WorkerCodec(const TableSpec& spec, std::size_t table_bytes);

  /// Where every answer is put, at its chunk's offset.
  [[nodiscard]] Arena& landing() const { return *landing_; }
  [[nodiscard]] Arena& outgoing() const { return *outgoing_; }
  [[nodiscard]] const std::shared_ptr<Arena>& residual() const { return residual_; }

  /// Nothing if the gradient is to travel as it is, which leaves the residual alone.
  [[nodiscard]] std::optional<LocalSpan> encode(const Chunk& chunk, std::uint64_t used, const float* gradient);
  void drop_residual(const Chunk& chunk) { std::fill_n(residual_->floats() + chunk.offset, chunk.count, 0); }

  /// Takes the answer to `request` out of the landing place. Throws Error if it is malformed.
  void take(const Chunk& chunk, const ChunkRequest& request, const ChunkReply& reply,
            std::span<const std::byte> payload, float* weights);

 private:
  ChunkCodec pushes_;
  ChunkCodec pulls_;
  std::shared_ptr<Arena> residual_;
  std::shared_ptr<Arena> outgoing_;
  std::shared_ptr<Arena> landing_;
  std::shared_ptr<Arena> held_;
};

}  // namespace paceline

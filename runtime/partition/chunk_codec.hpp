#pragma once

#include "kernels/codecs.hpp"
#include "kernels/update.hpp"
#include "runtime/wire/layout.hpp"

namespace paceline {

/// Writes and reads the payloads of one table in one direction. docs/reference/formats.md describes them. A payload has
/// the blocks of the segments that `used` has a bit for, and is never larger than its chunk.
class ChunkCodec {
 public:
  enum class Direction : std::uint8_t { push, pull };

  ChunkCodec(const TableSpec& spec, Direction direction);

  /// Whether these values are finite, and so far from overflowing that no residual of theirs can. Others travel as they
  /// are.
  [[nodiscard]] static bool can_carry(const Chunk& chunk, std::uint64_t used, const float* values);

  [[nodiscard]] std::size_t payload_bytes(const Chunk& chunk, std::uint64_t used) const;
  /// Adds `values`, less `base` unless that is null, to the residual. Then moves what it can from there to the payload.
  void encode(const Chunk& chunk, std::uint64_t used, const float* values, const float* base, float* residual,
              std::byte* payload);
  /// Returns false if the payload is malformed, and may then have written some of it.
  [[nodiscard]] bool decode(const Chunk& chunk, std::uint64_t used, std::span<const std::byte> payload, float* to,
                            bool adds) const;

 private:
  struct Block {
    Codec codec = Codec::none;
    std::size_t offset = 0;  // In the chunk.
    std::size_t count = 0;
    std::size_t taken = 0;  // By top-k.
    std::size_t start_bytes = 0;
  };

  /// Returns their bytes.
  std::size_t for_each_block(const Chunk& chunk, std::uint64_t used, const auto& visit) const;
  void encode_largest(const Block& block, float* sum, float peak, std::int16_t* codes);
  [[nodiscard]] static bool decode_block(const Block& block, const std::byte* from, float* to, bool adds);

  Codec codec_;
  double share_;
  std::vector<bool> is_exact_;  // By tensor.
  kernels::SiftSpace space_;
  std::vector<float> taken_;
};

}  // namespace paceline

#pragma once

#include <map>

#include "runtime/partition/chunk_codec.hpp"
#include "runtime/partition/weight_store.hpp"
#include "runtime/wire/chunk_message.hpp"

namespace paceline {

/// A shard's side of a compressed table. Chunks are numbered within the shard.
///
/// In rounds, a round's change is coded once, and the store takes only what the code holds; the rest waits in a
/// residual. So the store and all workers have the same bits. Otherwise the store takes each update whole, and a reader
/// is sent the code of how that differs from what it holds.
class ShardCodec {
 public:
  ShardCodec(const TableSpec& spec, std::span<const Chunk> chunks, WeightStore& store);

  /// From here on, a reader's first answer for each chunk is the whole chunk; but in rounds only if the store
  /// `may_change` otherwise than by those.
  void restart(std::span<const Rank> members, bool may_change);

  /// Valid until the next call for this worker. Null if the payload is malformed.
  [[nodiscard]] const float* gradient(Rank worker, std::size_t chunk, const ChunkRequest& push,
                                      std::span<const std::byte> payload);

  /// The same for a backup, whose `codes` start with such a payload. It takes that off.
  [[nodiscard]] const float* take_gradient(Rank worker, std::size_t chunk, std::uint64_t used,
                                           std::span<const std::byte>& codes);

  /// These two come before and after the rule has updated the store from a round. `used` names what it changed.
  void before_round(std::size_t chunk);
  void after_round(std::size_t chunk, std::uint64_t used, float* residual);

  /// Fills in the reply's form. Unless that is the whole chunk, it writes the payload, and returns its size.
  /// `weights` are what the reader is to get: the store's, or outside rounds a prediction.
  [[nodiscard]] std::size_t answer(Rank worker, std::size_t chunk, const float* weights, ChunkReply& reply,
                                   std::byte* payload);

 private:
  static constexpr std::uint64_t never = ~std::uint64_t{0};

  struct Round {
    std::uint64_t number = 0;
    std::optional<std::uint64_t> used;  // Empty if it has no code.
  };
  struct Reader {
    std::vector<std::uint64_t> rounds;  // By chunk: the one that it last read.
    std::shared_ptr<Arena> held;        // Unless in rounds.
    std::vector<float> gradient;
    std::optional<std::pair<std::size_t, Clock>> decoded;
  };

  [[nodiscard]] std::shared_ptr<Arena> new_array() const;
  [[nodiscard]] float* part(const std::shared_ptr<Arena>& array, std::size_t chunk) const {
    return array->floats() + offsets_[chunk];
  }
  [[nodiscard]] std::span<std::byte> code_of_round(std::size_t chunk, std::uint64_t used) const;

  ChunkCodec pushes_;
  ChunkCodec pulls_;
  bool in_rounds_;
  bool takes_means_;
  std::span<const Chunk> chunks_;
  WeightStore& store_;
  std::vector<std::size_t> offsets_;
  std::vector<float> scratch_;
  std::vector<Round> rounds_;
  std::shared_ptr<Arena> codes_;
  std::map<Rank, Reader> readers_;
};

}  // namespace paceline

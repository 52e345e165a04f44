#pragma once

#include <map>
#include <span>

#include <paceline/transport.hpp>

#include "runtime/wire/control.hpp"
#include "transport/transfer.hpp"

namespace paceline {

/// The part of one tensor that lies in one chunk. Offsets and counts are in floats.
struct Segment {
  std::uint32_t tensor = 0;
  std::size_t offset = 0;  ///< In its chunk.
  std::size_t count = 0;
  Halves halves = Halves::none;
};

/// One bit each in a push, which says whether the tensor was used.
constexpr std::size_t max_segments = 64;

/// A codec works on so many floats of a tensor at a time. No chunk ends within such a block, so how a table is cut
/// changes no bit. Top-k's spans enough of a layer to pass over the units that are idle.
[[nodiscard]] constexpr std::size_t block_floats(Codec codec) {
  if (codec == Codec::none) return 1;
  return codec == Codec::top_k ? 16384 : 4096;
}

struct Chunk {
  std::size_t offset = 0;  ///< In the table's arena.
  std::size_t count = 0;
  std::uint32_t owner = 0;  ///< A shard, or a place in the ring.
  std::vector<Segment> segments;
  std::uint32_t fragment = 0;  ///< Of all its tensors.

  [[nodiscard]] std::size_t bytes() const { return count * sizeof(float); }
  [[nodiscard]] std::size_t offset_bytes() const { return offset * sizeof(float); }
};

/// Where a table's tensors lie in its arenas, how those are cut into chunks, and who owns each. Every role
/// works it out for itself, from the spec and the number of owners alone.
struct Layout {
  Layout(const TableSpec& spec, std::uint32_t owners);

  /// Where `count` values of a block lie in one segment.
  struct Overlap {
    std::size_t chunk, segment, in_chunk, in_block, count;
  };
  /// Throws Error unless the block lies within a tensor.
  [[nodiscard]] std::vector<Overlap> overlaps(const DenseBlock& block) const;
  /// With only the chunks of `owner`.
  [[nodiscard]] Layout part_of(std::uint32_t owner) const;

  std::vector<std::size_t> tensor_offsets;  ///< Each on a cache line.
  std::vector<std::uint32_t> tensor_fragments;
  std::map<std::string, std::pair<std::size_t, std::size_t>> tensor_spans;  ///< By name: the offset and the count.
  std::vector<Chunk> chunks;  ///< In the default order of pushing. Even an empty table has one, for its clock.
  std::size_t bytes = 0;
};

/// Whether a ring's members all own the whole table, since it is one small chunk.
[[nodiscard]] bool suits_butterfly(const TableSpec& spec);

/// Whether each worker owns the whole table: those, and the members of a gossip.
[[nodiscard]] bool is_replicated(const TableSpec& spec);
/// Whether each member of its ring also runs the rule for the chunks of the member before it.
[[nodiscard]] bool has_ring_backups(const TableSpec& spec, std::size_t members);

[[nodiscard]] std::size_t largest_bytes(std::span<const Chunk> chunks);

/// Two chunks in flight keep a link busy, and eight leave room for jitter.
constexpr std::uint32_t narrowest_network_window = 2;
constexpr std::uint32_t widest_network_window = 8;

/// The inbox for each of `senders` peers that lend us `chunks`, of which there is at least one.
[[nodiscard]] Window inbox_window(const TableSpec& spec, Transport transport, std::span<const Chunk> chunks,
                                  std::size_t senders);

/// Lowers the chunk size, and sets the window unless the user did, so that what `flows` connections through one link
/// have in flight takes about 10 ms to cross it. On a long link it is several round trips' worth. It leaves a
/// table on a fast network as it is.
void fit_to_link(TableSpec& spec, const LinkSpeed& speed, std::size_t flows);

}  // namespace paceline

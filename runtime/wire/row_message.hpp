#pragma once

#include "runtime/wire/chunk_message.hpp"

namespace paceline {

/// The header of a piece that is lent, either way, on a sparse table's lane. An operation is one or more pieces to a
/// shard, and several may be under way. They are answered in their order. A *record* is a key and then 32-bit numbers.
struct RowMessage {
  enum class Kind : std::uint8_t {
    read,  ///< Keys. Each piece is answered with their rows.
    push,  ///< Records of increments. The last piece is answered once all are applied.
  };

  Kind kind = Kind::read;
  std::uint8_t is_last = 0;    ///< Of a push.
  std::uint8_t cut = 0;        ///< A push calls for a cut, or its answer says that one is due.
  std::uint8_t is_resent = 0;  ///< The last primary was lost before it answered.
  Epoch epoch;
  Clock clock;                  ///< The worker's. In an answer, the lowest: the rows hold all that is stamped earlier.
  std::uint64_t samples = 0;    ///< Of a push; or else of the whole table.
  std::uint32_t most_lag = 0;   ///< That a read accepts.
  std::uint32_t rate_bits = 0;  ///< Of a push: a float, the factor on the rule's learning rate.
  std::uint32_t rows_stored = 0;  ///< In an answer.
  std::uint32_t rows_refused = 0;
  std::uint64_t rows_without_room = 0;
};

/// A shard applies a push in one go, during which it gives no sign of life.
constexpr std::size_t max_push_rows = std::size_t{1} << 24;
constexpr std::size_t max_push_bytes = std::size_t{1} << 30;

}  // namespace paceline

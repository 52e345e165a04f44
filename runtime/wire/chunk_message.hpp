#pragma once

#include "base/ids.hpp"
#include "transport/frame.hpp"

namespace paceline {

/// Control messages have a lane to themselves, so that no table's full window holds them up.
constexpr Lane control_lane = 0;
constexpr Lane bulk_lane = 1;  ///< For all but the start of a long one.
constexpr std::size_t max_tables = max_lanes - 2;

[[nodiscard]] constexpr Lane lane_of_table(std::size_t table) { return static_cast<Lane>(table + 2); }
[[nodiscard]] constexpr std::size_t table_of_lane(Lane lane) { return lane - 2U; }

/// A worker lends each of these, and the shard answers each with one put into the worker's weights.
enum class Operation : std::uint8_t {
  push,
  push_pull,
  pull,
  fetch,  ///< Reads the weights as they are stored, at once. On a ring, each owner sends its own round.
};

[[nodiscard]] constexpr bool pushes(Operation operation) { return operation <= Operation::push_pull; }

/// Of one push, so that the sum of a round's cannot overflow.
constexpr std::uint64_t max_push_samples = std::uint64_t{1} << 40;

struct ChunkRequest {
  Operation operation = Operation::pull;
  std::uint8_t calls_cut : 1 = 0;
  std::uint8_t is_resent : 1 = 0;  ///< The last primary was lost before it answered.
  std::uint8_t is_coded : 1 = 0;
  std::uint8_t skips_look_ahead : 1 = 0;
  std::uint8_t is_carried : 1 = 0;  ///< Its gradient is to come in the push of `carrier`. See HostReducer.
  std::uint8_t is_sum : 3 = 0;      ///< Of a whole host, on which `carrier` is the lowest rank.
  std::uint16_t carrier = 0;
  Epoch epoch;
  ChunkId chunk;
  std::uint32_t lowest_read = 0;  ///< The lowest version that a push was made from, of any chunk.
  Clock clock;
  std::uint64_t samples = 0;   ///< Of this push.
  std::uint64_t position = 0;  ///< The samples of all workers before it: its place in the schedule.
  std::uint64_t used = 0;      ///< One bit for each segment with a gradient. With none, there is no payload.
};

struct ChunkReply {
  enum class Form : std::uint16_t {
    whole,   ///< The chunk, or nothing if the worker's copy stands.
    change,  ///< The code of what to add to the segments in `used`.
    mean,    ///< The code of what they now hold.
  };

  Epoch epoch;
  ChunkId chunk;
  std::uint64_t position = 0;
  std::uint64_t staleness = 0;
  std::uint16_t refused = 0;
  std::uint16_t looks_ahead = 0;  ///< The payload is a prediction.
  std::uint32_t cut_due = 0;      ///< A push that the chunk has taken called for a cut.
  std::uint16_t dropped = 0;      ///< The scheduler had no use for the push.
  Form form = Form::whole;
  std::uint32_t version = 0;
  std::uint64_t used = 0;
};

/// Between workers, for a table on a ring.
struct RingMessage {
  enum class Phase : std::uint32_t {
    sum,      ///< A partial one is lent.
    update,   ///< The owner lends the whole sum to its backup.
    result,   ///< The new weights are put.
    receipt,  ///< The backup has applied the update.
  };

  Phase phase = Phase::sum;
  Epoch epoch;
  ChunkId chunk;
  std::uint16_t refused = 0;
  std::uint16_t cut_due = 0;
  std::uint64_t operation = 0;  ///< Counts the table's operations, from 1.
  std::uint64_t used = 0;
  std::uint64_t samples = 0;  ///< That the payload is a mean over.
  std::uint64_t counted = 0;  ///< Those, and the samples of refused pushes.
};

/// Between two workers under gossip. The chunk after the last stands for the samples that each member has pushed.
struct GossipMessage {
  Epoch cut_due_in;  ///< The last in which the sender has heard a call for a cut.
  ChunkId chunk;
  std::uint32_t is_answer = 0;  ///< An offer has its sender's values, and the answer what that is to add to them.
};

}  // namespace paceline

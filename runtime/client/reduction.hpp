#pragma once

#include "runtime/client/worker_table.hpp"

namespace paceline {

/// Some workers' pushes to one chunk, made one: their mean, or for the rule Add their sum.
struct Partial {
  LocalSpan values;  ///< Nothing counts but the segments of `used`.
  std::uint64_t used = 0;
  std::uint64_t samples = 0;
  std::uint64_t counted = 0;
  bool cut_due = false;
};

/// The arithmetic and the bookkeeping that the routes among workers share. It does no I/O. A fetch is a round to
/// which nobody contributes, so that all get each owner's weights.
class Reduction {
 public:
  /// This worker owns the chunks whose owner is `owner`, and keeps a backup of any others that it concludes.
  Reduction(WorkerTable& table, std::uint32_t owner);

  void begin();
  /// Whether the operation needs no message, since all members always have the same weights.
  [[nodiscard]] bool moves_nothing() const { return table_.request().operation == Operation::pull; }

  /// This worker's part, in its gradient's memory. If that is not finite, it is empty and `refused` is set.
  [[nodiscard]] Partial own_part(std::uint32_t chunk, std::uint64_t used, bool& refused);
  /// `to` may be the memory of either.
  [[nodiscard]] Partial combine(std::uint32_t chunk, const Partial& first, const Partial& second, LocalSpan to) const;
  /// The same for a chunk that we own, and conclude() makes the same bits from it as from both.
  [[nodiscard]] Partial sum(std::uint32_t chunk, const Partial& first, const Partial& second, LocalSpan to) const;

  /// Ends the operation for a chunk, and leaves the result in the weights. Returns false if refused.
  [[nodiscard]] bool conclude(std::uint32_t chunk, std::span<const Partial> parts, Occasion occasion = {});
  /// Tells the table, given the samples that all workers counted.
  void chunk_done(std::uint32_t chunk, std::uint64_t counted, bool refused, bool cut_due);

  [[nodiscard]] RingMessage message(std::uint32_t chunk, const Partial& partial) const;
  /// Throws Error if the message cannot be for this table now, or in its next operation.
  [[nodiscard]] RingMessage checked(const Header& header, const Lease& lease) const;
  [[nodiscard]] bool is_current(const RingMessage& message) const { return message.operation == operation_; }

 private:
  [[nodiscard]] Updater& updater() const { return table_.dense_partition()->updater(); }
  void report_refusal(std::uint32_t chunk, bool of_own_push, std::string_view why);

  WorkerTable& table_;
  const std::vector<Chunk>& chunks_;
  std::uint32_t owner_;
  std::vector<std::uint32_t> places_;  // Of each chunk, among its owner's.
  std::uint64_t operation_ = 0;
  std::optional<Clock> last_warned_;
};

[[nodiscard]] Partial partial_of(const RingMessage& message, const Lease& lease);
/// What is lent for a partial.
[[nodiscard]] inline LocalSpan payload_of(const Partial& partial) {
  return partial.used != 0 ? partial.values : LocalSpan{};
}

}  // namespace paceline

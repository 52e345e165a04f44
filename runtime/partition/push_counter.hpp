#pragma once

#include <array>
#include <span>

#include <paceline/snapshot.hpp>

#include "runtime/partition/records.hpp"

namespace paceline {

/// Counts the pushes of keys that have no row yet, in fixed memory. A key's hash picks a bucket of four entries, in
/// which the one that was pushed longest ago makes way. So a count may be too low, and is never too high.
///
/// Buckets are numbered for the whole table, and none spans two hash slots, so the number of shards changes no count.
/// A shard touches only its own.
class PushCounter {
 public:
  struct Entry {
    RowKey key;
    std::uint64_t stamp : 48;   ///< RowTime::now after its last push.
    std::uint64_t pushes : 16;  ///< 0 if it is vacant.
  };
  /// The unit of an export.
  static constexpr std::size_t page_entries = 4096;

  /// With 0 bytes it has no page, and nothing may be counted.
  explicit PushCounter(std::uint64_t bytes);

  [[nodiscard]] std::size_t pages() const { return is_used_.size(); }
  /// Where the key's entry is, or else the one that is to make way for it.
  [[nodiscard]] std::size_t place_for(RowKey key) const;
  [[nodiscard]] const Entry& operator[](std::size_t place) const { return entries_[place]; }
  void set(std::size_t place, Entry entry);
  void clear();

  /// Calls `visit(place)` for each entry of the page that is not vacant.
  void for_each_in(std::size_t page, const auto& visit) const {
    for (auto place = page * page_entries; is_used_[page] && place < (page + 1) * page_entries; ++place) {
      if (entries_[place].pushes > 0) visit(place);
    }
  }

  /// For a backup: the place and its entry, as three words.
  void append(std::size_t place, std::vector<std::uint64_t>& words) const;
  /// Throws Error if they are malformed.
  void put(std::span<const std::uint64_t> words);

 private:
  static constexpr std::size_t bucket_entries = 4;
  static_assert(bucket_entries * sizeof(Entry) << hash_slot_bits == counter_unit_bytes);

  std::shared_ptr<Arena> memory_;
  std::span<Entry> entries_;
  std::vector<bool> is_used_;  // By page.
};

}  // namespace paceline

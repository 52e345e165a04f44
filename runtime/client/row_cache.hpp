#pragma once

#include "base/ids.hpp"
#include "runtime/partition/row_format.hpp"

namespace paceline {

/// A worker's copies of rows, each with the shard's clock from when it was fetched. When it is full, a row that has not
/// been read since the hand last came round makes way.
class RowCache {
 public:
  RowCache(std::size_t width, std::uint64_t max_bytes);

  /// Calls `visit(i, row, lag)` for each key in turn, with a null row unless there is one within `most_lag`.
  void read(std::span<const RowKey> keys, Clock now, std::uint64_t most_lag, const auto& visit) {
    const auto key_at = [&](std::size_t at) { return keys[at]; };
    records_.find_each(keys.size(), key_at, [&](std::size_t at, float* record) {
      const Tag tag = record != nullptr ? tag_of(record) : Tag{};
      if (tag.is_valid == 0 || now.value - tag.stamp > most_lag) return visit(at, nullptr, 0);
      set_tag(record, {tag.stamp, 1, 1});
      visit(at, record + row_offset, now.value - tag.stamp);
    });
  }
  /// `rows` are those of the keys at `places`.
  void put(std::span<const RowKey> keys, std::span<const std::size_t> places, const std::byte* rows, Clock stamp);
  /// Keeps its rows holding this worker's own updates: it adds increments, and forgets a row that has a gradient.
  void follow(const Records& push, const RowFormat& format);
  void clear() {
    records_.clear();
    hand_ = 0;
  }

 private:
  // Lies between a record's key and its row.
  struct Tag {
    std::uint64_t stamp : 62;
    std::uint64_t is_valid : 1;
    std::uint64_t was_read : 1;
  };
  static constexpr std::size_t row_offset = key_floats + sizeof(Tag) / sizeof(float);

  [[nodiscard]] static Tag tag_of(const float* record);
  static void set_tag(float* record, Tag tag);
  [[nodiscard]] float* make_room(RowKey key);

  std::size_t width_;
  Records records_;
  std::size_t capacity_;
  std::size_t hand_ = 0;
};

}  // namespace paceline

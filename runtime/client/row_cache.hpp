#pragma once

#include <algorithm>
#include <limits>

#include "base/ids.hpp"
#include "runtime/partition/row_format.hpp"

namespace paceline {

/// A worker's copies of rows, each with the shard's clock from when it was fetched. When it is full, a row that has not
/// been read since the hand last came round makes way. Storing a row costs about as much as fetching it, so while few
/// rows are read twice, a full cache takes one only at its second fetch, as TinyLFU's doorkeeper does.
class RowCache {
 public:
  RowCache(std::size_t width, std::uint64_t max_bytes)
      : width_(width),
        records_(row_offset + width),
        capacity_(
            std::min<std::uint64_t>(max_bytes / (records_.record_bytes() + Records::index_bytes + bits_per_row / 4),
                                    std::numeric_limits<std::uint32_t>::max())) {}

  /// Takes out of `places` each whose key has a row within `most_lag`, and calls `visit(place, row, lag)` for it.
  /// Returns how many those were.
  std::size_t take(std::span<const RowKey> keys, std::vector<std::size_t>& places, Clock now, std::uint64_t most_lag,
                   const auto& visit) {
    if (records_.size() == 0) return 0;
    std::size_t misses = 0;
    const auto key_at = [&](std::size_t at) { return keys[places[at]]; };
    records_.find_each(places.size(), key_at, [&](std::size_t at, float* record) {
      const Tag tag = record != nullptr ? tag_of(record) : Tag{};
      if (tag.is_valid == 0 || now.value - tag.stamp > most_lag) return (void)(places[misses++] = places[at]);
      set_tag(record, {tag.stamp, 1, 1});
      ++repeats_;
      visit(places[at], record + row_offset, now.value - tag.stamp);
    });
    const auto hits = places.size() - misses;
    places.resize(misses);
    return hits;
  }
  void take(std::span<const RowKey> keys, std::vector<std::size_t>& places, Clock now, std::uint64_t most_lag) {
    take(keys, places, now, most_lag, [](auto... /*row*/) {});
  }

  /// `rows` are those of the keys at `places`.
  void put(std::span<const RowKey> keys, std::span<const std::size_t> places, const std::byte* rows, Clock stamp) {
    const auto row_bytes = width_ * sizeof(float);
    const auto key_at = [&](std::size_t at) { return keys[places[at]]; };
    records_.find_each(capacity_ > 0 ? places.size() : 0, key_at, [&](std::size_t at, float* record) {
      // It was looked up ahead, and may since have made way.
      if (record == nullptr || key_of(record) != key_at(at)) record = admit(key_at(at));
      if (record == nullptr) return;
      set_tag(record, {stamp.value, 1, 0});
      std::memcpy(record + row_offset, rows + at * row_bytes, row_bytes);
    });
  }

  /// Keeps its rows holding this worker's own updates: it adds increments, or else forgets their rows.
  void follow(const Records& push, const RowFormat& format) {
    if (!format.only_adds()) return forget(push);
    for_each_pushed(
        push, [&](const float* own, float* record) { format.add(own + key_floats, record + row_offset, width_); });
  }
  void forget(const Records& push) {
    for_each_pushed(push, [](const float* /*own*/, float* record) { set_tag(record, {}); });
  }

  [[nodiscard]] std::size_t bytes() const { return records_.size() * records_.record_bytes(); }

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
  static constexpr std::size_t bits_per_row = 16;  // Or up to twice that, for a power of two.
  // With fewer repeats than one for so many new rows, storing them all costs more than it saves.
  static constexpr std::uint64_t rows_per_repeat = 8;

  [[nodiscard]] static Tag tag_of(const float* record) {
    Tag tag{};
    std::memcpy(&tag, record + key_floats, sizeof tag);
    return tag;
  }

  static void set_tag(float* record, Tag tag) { std::memcpy(record + key_floats, &tag, sizeof tag); }

  void for_each_pushed(const Records& push, const auto& visit) {
    const auto key_at = [&](std::size_t at) { return key_of(push[at]); };
    records_.find_each(records_.size() == 0 ? 0 : push.size(), key_at, [&](std::size_t at, float* record) {
      if (record != nullptr) visit(push[at], record);
    });
  }

  // Returns null if the key is turned away.
  [[nodiscard]] float* admit(RowKey key) {
    ++new_rows_;
    if (records_.size() < capacity_) return records_.add(key).first;
    const bool is_repeat = note_fetch(key);
    repeats_ += is_repeat ? 1 : 0;
    if (!is_repeat && repeats_ * rows_per_repeat < new_rows_) return nullptr;
    float* record = records_.find(key);  // A batch may name it twice.
    return record != nullptr ? record : make_room(key);
  }

  // Returns whether it was among the last `capacity_` or so, but for a few in a hundred that share a bit.
  [[nodiscard]] bool note_fetch(RowKey key) {
    if (fetches_++ % capacity_ == 0) {
      fetched_.assign(std::bit_ceil(capacity_ * bits_per_row), false);
      repeats_ /= 2;
      new_rows_ /= 2;
    }
    auto bit = fetched_[scrambled(~key) & (fetched_.size() - 1)];
    const bool was_set = bit;
    bit = true;
    return was_set;
  }

  [[nodiscard]] float* make_room(RowKey key) {
    while (true) {
      const auto place = std::exchange(hand_, (hand_ + 1) % capacity_);
      const Tag tag = tag_of(records_[place]);
      if (tag.was_read == 0) {
        records_.rename(place, key);
        return records_[place];
      }
      set_tag(records_[place], {tag.stamp, tag.is_valid, 0});
    }
  }

  std::size_t width_;
  Records records_;
  std::size_t capacity_;
  std::size_t hand_ = 0;
  std::vector<bool> fetched_;  // Made when the cache is first full.
  std::uint64_t fetches_ = 0;
  // Both fade, so that they tell of the last few times `capacity_` fetches.
  std::uint64_t new_rows_ = 0;
  std::uint64_t repeats_ = 0;
};

}  // namespace paceline

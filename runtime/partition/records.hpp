#pragma once

#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include <boost/unordered/unordered_flat_map.hpp>
#include <paceline/sparse_table.hpp>

#include "base/scramble.hpp"
#include "transport/arena.hpp"

namespace paceline {

/// Part of the wire format.
[[nodiscard]] constexpr std::size_t shard_of(RowKey key, std::size_t shards) {
  return (scrambled(key) >> 32) * shards >> 32;
}

/// A record starts with its key, and an integer lies in the bits of a float.
constexpr std::size_t key_floats = sizeof(RowKey) / sizeof(float);

[[nodiscard]] inline RowKey key_of(const void* record) {
  RowKey key = 0;
  std::memcpy(&key, record, sizeof key);
  return key;
}

/// Records of one size, by key and in the order that they came. They never move, so growing needs no second copy.
class Records {
 public:
  /// What the index takes for each record, when it is half full.
  static constexpr std::size_t index_bytes = 34;

  /// `floats` counts those of the key too. A block has 16 to 32 MiB, of which only what is touched takes memory.
  explicit Records(std::size_t floats)
      : floats_(floats), block_bits_(static_cast<int>(std::bit_width((std::size_t{4} << 20) / floats))) {}

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] std::size_t record_bytes() const { return floats_ * sizeof(float); }
  [[nodiscard]] float* operator[](std::size_t place) const {
    return blocks_[place >> block_bits_]->floats() + (place & ((std::size_t{1} << block_bits_) - 1)) * floats_;
  }
  /// Null if there is none.
  [[nodiscard]] float* find(RowKey key) const {
    const Index& index = indices_[scrambled(key) % indices_.size()];
    const auto found = index.find(key);
    return found == index.end() ? nullptr : (*this)[found->second];
  }

  /// Of a key that has a record.
  [[nodiscard]] std::size_t place_of(RowKey key) { return index_of(key).at(key); }
  /// The record, and whether it is new. Of a new one, only the key is set.
  std::pair<float*, bool> add(RowKey key) {
    if (size_ == blocks_.size() << block_bits_) {
      blocks_.push_back(Arena::allocate(record_bytes() << block_bits_, Sharing::none));
    }
    const auto [entry, is_new] = index_of(key).try_emplace(key, static_cast<std::uint32_t>(size_));
    float* record = (*this)[entry->second];
    if (!is_new) return {record, false};
    ++size_;
    std::memcpy(record, &key, sizeof key);
    return {record, true};
  }

  /// Gives a record to a key that has none.
  void rename(std::size_t place, RowKey key) {
    float* record = (*this)[place];
    index_of(key_of(record)).erase(key_of(record));
    index_of(key).emplace(key, static_cast<std::uint32_t>(place));
    std::memcpy(record, &key, sizeof key);
  }

  /// Keeps the memory.
  void clear() {
    if (std::exchange(size_, 0) == 0) return;
    for (Index& index : indices_) index.clear();
  }

  /// Calls `visit(i, record or null)` for each `key_at(i)` in turn. It looks several up ahead, so that their misses in
  /// the processor's cache overlap.
  void find_each(std::size_t count, const auto& key_at, const auto& visit) const {
    std::array<float*, 16> found{};
    for (std::size_t start = 0; start < count; start += found.size()) {
      const auto group = std::min(found.size(), count - start);
      for (std::size_t i = 0; i < group; ++i) {
        found[i] = find(key_at(start + i));
      }
      for (std::size_t i = 0; i < group; ++i) {
        for (std::size_t at = 0; found[i] != nullptr && at < std::min<std::size_t>(floats_, 128); at += 16) {
          __builtin_prefetch(found[i] + at);
        }
      }
      for (std::size_t i = 0; i < group; ++i) visit(start + i, found[i]);
    }
  }

 private:
  using Index = boost::unordered_flat_map<RowKey, std::uint32_t>;

  [[nodiscard]] Index& index_of(RowKey key) { return indices_[scrambled(key) % indices_.size()]; }

  std::size_t floats_;
  int block_bits_;
  std::size_t size_ = 0;
  std::vector<std::shared_ptr<Arena>> blocks_;
  std::array<Index, 16> indices_;  // One alone would hold the loop for seconds when it grows.
};

}  // namespace paceline

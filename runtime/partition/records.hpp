#pragma once

#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include <boost/unordered/unordered_flat_map.hpp>
#include <paceline/sparse_table.hpp>

#include "base/scramble.hpp"
#include "runtime/wire/table_spec.hpp"
#include "transport/arena.hpp"

namespace paceline {

/// Part of the wire format.
[[nodiscard]] constexpr std::size_t shard_of(RowKey key, std::size_t shards) {
  return (scrambled(key) >> (64 - hash_slot_bits)) * shards >> hash_slot_bits;
}

/// A record starts with its key, and an integer lies in the bits of a float.
constexpr std::size_t key_floats = sizeof(RowKey) / sizeof(float);

[[nodiscard]] inline RowKey key_of(const void* record) {
  RowKey key = 0;
  std::memcpy(&key, record, sizeof key);
  return key;
}

/// Records of one size, by key and in the order that they came. Only remove() moves one, so growing needs no copy.
class Records {
 public:
  /// What the index takes for each record, when it is half full.
  static constexpr std::size_t index_bytes = 26;
  static constexpr std::size_t nowhere = ~std::size_t{0};

  /// `floats` counts those of the key too. A block has 16 to 32 MiB, of which only what is touched takes memory.
  explicit Records(std::size_t floats)
      : floats_(floats), block_bits_(static_cast<int>(std::bit_width((std::size_t{4} << 20) / floats))) {}

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] std::size_t record_bytes() const { return floats_ * sizeof(float); }
  [[nodiscard]] float* operator[](std::size_t place) const {
    return blocks_[place >> block_bits_]->floats() + (place & ((std::size_t{1} << block_bits_) - 1)) * floats_;
  }
  /// `nowhere` if it has no record.
  [[nodiscard]] std::size_t place_of(RowKey key) const {
    const Index& index = indices_[scrambled(key) % indices_.size()];
    const auto found = index.find(key);
    return found == index.end() ? nowhere : found->second;
  }
  /// Null if there is none.
  [[nodiscard]] float* find(RowKey key) const { return record_at(place_of(key)); }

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

  /// The last record takes its place. Of the blocks that come free, one is kept.
  void remove(std::size_t place) {
    const RowKey key = key_of((*this)[place]);
    index_of(key).erase(key);
    if (place != --size_) {
      const RowKey moved = key_of(std::memcpy((*this)[place], (*this)[size_], record_bytes()));
      index_of(moved).at(moved) = static_cast<std::uint32_t>(place);
    }
    if (blocks_.size() > (size_ >> block_bits_) + 2) blocks_.pop_back();
  }

  /// Calls `visit(i, place or nowhere)` for each `key_at(i)` in turn. It looks several up ahead, so that their misses
  /// in the processor's cache overlap.
  void place_each(std::size_t count, const auto& key_at, const auto& visit) const {
    std::array<std::size_t, 16> found{};
    for (std::size_t start = 0; start < count; start += found.size()) {
      const auto group = std::min(found.size(), count - start);
      for (std::size_t i = 0; i < group; ++i) found[i] = place_of(key_at(start + i));
      for (std::size_t i = 0; i < group; ++i) {
        const float* record = record_at(found[i]);
        for (std::size_t at = 0; record != nullptr && at < std::min<std::size_t>(floats_, 128); at += 16) {
          __builtin_prefetch(record + at);
        }
      }
      for (std::size_t i = 0; i < group; ++i) visit(start + i, found[i]);
    }
  }
  /// The same with `visit(i, record or null)`.
  void find_each(std::size_t count, const auto& key_at, const auto& visit) const {
    place_each(count, key_at, [&](std::size_t at, std::size_t place) { visit(at, record_at(place)); });
  }

 private:
  // Aligned as a place is, so that an entry of the index has no padding.
  struct PackedKey {
    PackedKey(RowKey key) : halves(std::bit_cast<decltype(halves)>(key)) {}  // NOLINT(*-explicit-*)
    [[nodiscard]] RowKey value() const { return std::bit_cast<RowKey>(halves); }
    friend bool operator==(PackedKey one, PackedKey other) { return one.value() == other.value(); }
    friend std::size_t hash_value(PackedKey key) { return key.value(); }

    std::array<std::uint32_t, 2> halves;
  };
  using Index = boost::unordered_flat_map<PackedKey, std::uint32_t>;

  [[nodiscard]] float* record_at(std::size_t place) const { return place == nowhere ? nullptr : (*this)[place]; }
  [[nodiscard]] Index& index_of(RowKey key) { return indices_[scrambled(key) % indices_.size()]; }

  std::size_t floats_;
  int block_bits_;
  std::size_t size_ = 0;
  std::vector<std::shared_ptr<Arena>> blocks_;
  std::array<Index, 16> indices_;  // One alone would hold the loop for seconds when it grows.
};

}  // namespace paceline

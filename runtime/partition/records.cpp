#include "runtime/partition/records.hpp"

#include <bit>

namespace paceline {

// A block has 16 to 32 MiB, of which only what is touched takes memory.
Records::Records(std::size_t floats)
    : floats_(floats), block_bits_(static_cast<int>(std::bit_width((std::size_t{4} << 20) / floats))) {}

std::pair<float*, bool> Records::add(RowKey key) {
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

void Records::rename(std::size_t place, RowKey key) {
  float* record = (*this)[place];
  index_of(key_of(record)).erase(key_of(record));
  index_of(key).emplace(key, static_cast<std::uint32_t>(place));
  std::memcpy(record, &key, sizeof key);
}

void Records::clear() {
  if (std::exchange(size_, 0) == 0) return;
  for (Index& index : indices_) index.clear();
}

}  // namespace paceline

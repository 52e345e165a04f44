#include "runtime/client/row_cache.hpp"

#include <algorithm>
#include <limits>

namespace paceline {

RowCache::RowCache(std::size_t width, std::uint64_t max_bytes)
    : width_(width),
      records_(row_offset + width),
      capacity_(std::min<std::uint64_t>(max_bytes / (records_.record_bytes() + Records::index_bytes),
                                        std::numeric_limits<std::uint32_t>::max())) {}

RowCache::Tag RowCache::tag_of(const float* record) {
  Tag tag{};
  std::memcpy(&tag, record + key_floats, sizeof tag);
  return tag;
}

void RowCache::set_tag(float* record, Tag tag) { std::memcpy(record + key_floats, &tag, sizeof tag); }

void RowCache::put(std::span<const RowKey> keys, std::span<const std::size_t> places, const std::byte* rows,
                   Clock stamp) {
  const auto row_bytes = width_ * sizeof(float);
  for (std::size_t at = 0; at < places.size() && capacity_ > 0; ++at) {
    const RowKey key = keys[places[at]];
    float* record = records_.size() < capacity_ ? records_.add(key).first : records_.find(key);
    if (record == nullptr) record = make_room(key);
    set_tag(record, {stamp.value, 1, 0});
    std::memcpy(record + row_offset, rows + at * row_bytes, row_bytes);
  }
}

void RowCache::follow(const Records& push, const RowFormat& format) {
  const auto key_at = [&](std::size_t at) { return key_of(push[at]); };
  records_.find_each(records_.size() == 0 ? 0 : push.size(), key_at, [&](std::size_t at, float* record) {
    if (record == nullptr) return;
    format.takes_gradients ? set_tag(record, {}) : format.add(push[at] + key_floats, record + row_offset, width_);
  });
}

float* RowCache::make_room(RowKey key) {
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

}  // namespace paceline

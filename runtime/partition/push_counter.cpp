#include "runtime/partition/push_counter.hpp"

#include <algorithm>

#include "base/errors.hpp"

namespace paceline {

PushCounter::PushCounter(std::uint64_t bytes)
    : is_used_(bytes / counter_unit_bytes * counter_unit_bytes / sizeof(Entry) / page_entries) {
  clear();
}

// Fresh memory, of which only what is touched is taken.
void PushCounter::clear() {
  if (pages() == 0) return;
  memory_ = Arena::allocate(pages() * page_entries * sizeof(Entry), Sharing::none);
  entries_ = {reinterpret_cast<Entry*>(memory_->span().data), pages() * page_entries};
  is_used_.assign(pages(), false);
}

// The order within a bucket decides nothing, since a checkpoint does not keep it.
std::size_t PushCounter::place_for(RowKey key) const {
  const std::size_t first = ((scrambled(key) >> 32) * (entries_.size() / bucket_entries) >> 32) * bucket_entries;
  const auto bucket = entries_.subspan(first, bucket_entries);
  const auto worth = [key](const Entry& entry) {
    const bool is_vacant = entry.pushes == 0;
    return std::tuple(is_vacant || entry.key != key, !is_vacant, std::uint64_t{entry.stamp}, entry.key);
  };
  return first + static_cast<std::size_t>(std::ranges::min_element(bucket, {}, worth) - bucket.begin());
}

void PushCounter::set(std::size_t place, Entry entry) {
  entries_[place] = entry;
  is_used_[place / page_entries] = true;
}

void PushCounter::append(std::size_t place, std::vector<std::uint64_t>& words) const {
  const auto [key, rest] = std::bit_cast<std::array<std::uint64_t, 2>>(entries_[place]);
  words.insert(words.end(), {place, key, rest});
}

void PushCounter::put(std::span<const std::uint64_t> words) {
  for (; !words.empty(); words = words.subspan(3)) {
    if (words.size() < 3 || words[0] >= entries_.size()) throw running_error("it sent a malformed count");
    set(words[0], std::bit_cast<Entry>(std::array{words[1], words[2]}));
  }
}

}  // namespace paceline

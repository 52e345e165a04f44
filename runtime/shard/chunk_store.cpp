#include "runtime/shard/chunk_store.hpp"

#include <numeric>

namespace paceline {

// Each buffer that is neither current nor spare is held by a pin, so as many spares as pins always suffice.
ChunkStore::ChunkStore(std::size_t chunks, std::size_t chunk_bytes, std::size_t pins)
    : stride_(round_up(chunk_bytes, 64)),
      arena_(Arena::allocate((chunks + pins) * stride_, Sharing::none)),
      current_(chunks),
      holders_(chunks, 1),
      spares_(pins) {
  holders_.resize(chunks + pins);
  std::iota(current_.begin(), current_.end(), Buffer{0});
  std::iota(spares_.rbegin(), spares_.rend(), static_cast<Buffer>(chunks));
}

float* ChunkStore::next_version(std::size_t chunk) {
  if (holders_[current_[chunk]] > 1) unpin(std::exchange(current_[chunk], pin_spare()));
  return floats(current_[chunk]);
}

ChunkStore::Buffer ChunkStore::pin(std::size_t chunk) {
  ++holders_[current_[chunk]];
  return current_[chunk];
}

ChunkStore::Buffer ChunkStore::pin_spare() {
  check(!spares_.empty(), "there is a spare for every pin");
  const Buffer buffer = spares_.back();
  spares_.pop_back();
  holders_[buffer] = 1;
  return buffer;
}

void ChunkStore::unpin(Buffer buffer) {
  if (--holders_[buffer] == 0) spares_.push_back(buffer);
}

LocalSpan ChunkStore::span(Buffer buffer, std::size_t bytes) const {
  return arena_->span().subspan(buffer * stride_, bytes);
}

}  // namespace paceline

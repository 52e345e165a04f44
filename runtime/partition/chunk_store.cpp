#include "runtime/partition/chunk_store.hpp"

namespace paceline {

ChunkStore::ChunkStore(std::size_t chunks, std::size_t chunk_bytes, std::size_t pins)
    : stride_(round_up(chunk_bytes, 64)), current_(chunks) {
  allow_pins(pins);
  for (Buffer& buffer : current_) buffer = pin_spare();
}

// Each buffer that is neither current nor spare is held by a pin, so as many spares as pins always suffice.
void ChunkStore::allow_pins(std::size_t pins) {
  const auto before = buffers_.size();
  const auto wanted = current_.size() + pins;
  if (wanted <= before) return;
  const auto arena = arenas_.emplace_back(Arena::allocate((wanted - before) * stride_, Sharing::none));
  for (std::size_t i = 0; i < wanted - before; ++i) buffers_.push_back(arena->span().subspan(i * stride_, stride_));
  holders_.resize(wanted);
  spares_.reserve(wanted);
  for (auto buffer = wanted; buffer-- > before;) spares_.push_back(static_cast<Buffer>(buffer));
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

LocalSpan ChunkStore::span(Buffer buffer, std::size_t bytes) const { return buffers_[buffer].subspan(0, bytes); }

}  // namespace paceline

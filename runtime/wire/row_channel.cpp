#include "runtime/wire/row_channel.hpp"

#include <algorithm>

#include "transport/lane.hpp"

namespace paceline {

RowChannel::RowChannel(Peer& peer, Lane lane, Window window, Source source)
    : peer_(&peer),
      lane_(lane),
      source_(std::move(source)),
      stride_bytes_(slot_stride(window.slot_bytes)),
      arena_(Arena::allocate(stride_bytes_ * window.slots, Sharing::read)),
      buffers_(window.slots) {
  for (Buffer& buffer : buffers_) buffer.channel = this;
  peer.link().prepare(*arena_);
  peer.link().open_inbox(lane, window);
}

void RowChannel::pump() {
  const std::size_t stride_floats = stride_bytes_ / sizeof(float);
  for (std::size_t at = 0; at < buffers_.size() && peer_ != nullptr; ++at) {
    if (buffers_[at].notes.busy) continue;
    const auto piece = source_(arena_->floats() + at * stride_floats);
    if (!piece) return;
    peer_->link().lend(Header::of(lane_, piece->message), arena_->span().subspan(at * stride_bytes_, piece->bytes),
                       buffers_[at]);
  }
}

bool RowChannel::is_idle() const {
  return std::ranges::none_of(buffers_, [](const Buffer& buffer) { return buffer.notes.busy; });
}

void RowChannel::Buffer::on_done(bool sent) {
  if (sent) channel->pump();
}

}  // namespace paceline

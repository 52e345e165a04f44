#include "transport/shm/shm_link.hpp"

#include <sys/socket.h>

#include <algorithm>

#include "transport/credit_link.hpp"
#include "transport/loop/watched_file.hpp"
#include "transport/shm/local_socket.hpp"
#include "transport/shm/ring.hpp"

namespace paceline {
namespace {

// Two for each lane are all that the runtime shares.
constexpr std::size_t max_shared_arenas = 4 * max_lanes;
// Frames in one turn, so that a busy link starves no other.
constexpr int frames_per_turn = 8;

class ShmLink final : public CreditLink {
 public:
  ShmLink(boost::asio::io_context& loop, File socket, std::shared_ptr<Arena> rings, bool connected_first, LinkInfo info)
      : CreditLink(loop, std::move(info), Landing::in_place),
        socket_(loop, std::move(socket), *this),
        rings_(std::move(rings)),
        out_(ring(connected_first ? 0 : 1)),
        in_(ring(connected_first ? 1 : 0)) {}

 private:
  Ring& ring(std::size_t index) { return (*reinterpret_cast<RingPair*>(rings_->span().data))[index]; }

  bool has_room() {
    if (written_ - peer_read_ >= Ring::size) peer_read_ = out_.read.load();
    return written_ - peer_read_ < Ring::size;
  }

  bool transmit() override {
    const auto before = written_;
    while (has_frame() && has_room()) {
      Ring::Slot& slot = out_.slots[written_ % Ring::size];
      fill(slot, take_frame().notes);
      slot.number.store(++written_);
      frame_sent();
    }
    if (written_ == before) return false;
    rouse_peer(out_.reader_sleeps);
    return true;
  }

  void fill(Ring::Slot& slot, Done::Notes& notes) {
    const LocalSpan& payload = notes.payload;
    if (is_small(notes.frame)) {
      std::copy_n(payload.data, payload.bytes, slot.payload.data());
    } else if (notes.frame.type == FrameType::lend) {
      const RemoteSpan shared = publish(payload);
      notes.frame.region = shared.key;
      notes.frame.offset = shared.base;
    } else {
      const auto target = peer_memory(notes.target.key, notes.target.base + notes.target.offset, payload.bytes);
      if (target.arena->sharing() != Sharing::write) throw running_error("it exposed memory that is read-only");
      std::memcpy(target.data, payload.data, payload.bytes);
    }
    slot.frame = notes.frame;
  }

  bool receive() override {
    const bool roused = socket_.take_readable();
    if (roused) read_socket();
    int count = 0;
    for (; count < frames_per_turn && has_arrival() && !failed(); ++count) read_slot();
    if (count == 0 && socket_ended_) on_hang_up();
    return count > 0 || roused;
  }

  [[nodiscard]] bool has_arrival() const { return in_.slots[read_ % Ring::size].number.load() == read_ + 1; }

  void read_slot() {
    const Ring::Slot& slot = in_.slots[read_ % Ring::size];
    // Its further cache lines are at the other core, and so are fetched side by side.
    const auto bytes = offsetof(Ring::Slot, payload) + (is_small(slot.frame) ? slot.frame.bytes : 0);
    for (std::size_t at = 64; at < std::min(bytes, sizeof slot); at += 64) {
      __builtin_prefetch(reinterpret_cast<const std::byte*>(&slot) + at);
    }
    const Frame frame = slot.frame;  // The peer could change the original after we checked it.
    std::span<std::byte> place = landing_place(frame);
    if (is_small(frame)) {
      std::copy_n(slot.payload.data(), place.size(), place.data());
    } else if (frame.type == FrameType::lend) {
      place = {peer_memory(frame.region, frame.offset, frame.bytes).data, frame.bytes};
    }
    if (++read_ % Ring::read_stride == 0) {
      in_.read.store(read_);
      rouse_peer(in_.writer_sleeps);
    }
    deliver(frame, place);
  }

  // A sleeper sets its flag and then looks at the ring; we changed the ring and now look at the flag. All four
  // accesses are sequentially consistent, so one of us sees the other.
  void rouse_peer(std::atomic<std::uint32_t>& sleeps) {
    // A full socket will wake the peer anyway, and a dead peer shows when we read.
    if (sleeps.load() != 0 && sleeps.exchange(0) != 0) local_socket::send(socket_.get(), 0);
  }

  bool await_events() override {
    if (!socket_ended_) socket_.watch_readable();
    in_.reader_sleeps.store(1);
    if (has_frame()) out_.writer_sleeps.store(1);
    return !has_arrival() && !(has_frame() && has_room());
  }

  void read_socket() {
    using Status = local_socket::Received::Status;
    while (!socket_ended_) {
      const auto received = local_socket::receive(socket_.get());
      if (received.status == Status::empty) return socket_.watch_readable();
      socket_ended_ = received.status == Status::ended;
      if (!received.file) continue;
      if (theirs_.size() == max_shared_arenas) throw running_error("it shared too many arenas");
      const bool writable = received.word == static_cast<std::uint64_t>(Sharing::write);
      theirs_.push_back(Arena::map(received.file, writable ? Sharing::write : Sharing::read));
    }
    wake();
  }

  LocalSpan peer_memory(std::uint32_t arena, std::uint64_t offset, std::uint64_t bytes) {
    if (arena >= theirs_.size()) read_socket();  // An arena is sent before the first frame that names it.
    if (arena >= theirs_.size() || !fits(offset, bytes, theirs_[arena]->span().bytes)) {
      throw running_error("it named memory that it has not shared");
    }
    return theirs_[arena]->span().subspan(offset, bytes);
  }

  RemoteSpan publish(LocalSpan span) override {
    auto found = std::ranges::find_if(ours_, [&](const auto& shared) {
      return shared.first.get() == span.arena && shared.second == span.arena->renewals();
    });
    if (found == ours_.end()) {
      const auto sharing = static_cast<std::uint64_t>(span.arena->sharing());
      if (!local_socket::send(socket_.get(), sharing, span.arena->file().get()) && errno != EPIPE &&
          errno != ECONNRESET) {
        throw running_error("cannot share memory: {}", errno_text());
      }
      found = ours_.insert(ours_.end(), {span.arena->shared_from_this(), span.arena->renewals()});
    }
    return {.key = static_cast<std::uint32_t>(found - ours_.begin()),
            .base = static_cast<std::uint64_t>(span.data - span.arena->span().data)};
  }

  void hang_up() override { ::shutdown(socket_.get(), SHUT_WR); }
  // The peer's arenas stay mapped, since leases may point into them.
  void release() noexcept override { socket_.close(); }

  WatchedFile socket_;
  std::shared_ptr<Arena> rings_;
  Ring& out_;
  Ring& in_;
  std::uint64_t written_ = 0;
  std::uint64_t peer_read_ = 0;
  std::uint64_t read_ = 0;
  bool socket_ended_ = false;
  std::vector<std::pair<std::shared_ptr<Arena>, std::size_t>> ours_;  // Both are numbered in the order of sharing.
  std::vector<std::shared_ptr<Arena>> theirs_;
};

}  // namespace

std::shared_ptr<Link> make_shm_link(boost::asio::io_context& loop, File socket, std::shared_ptr<Arena> rings,
                                    bool connected_first, LinkInfo info) {
  if (rings->span().bytes != sizeof(RingPair)) throw running_error("it shared rings of the wrong size");
  return std::make_shared<ShmLink>(loop, std::move(socket), std::move(rings), connected_first, std::move(info));
}

}  // namespace paceline

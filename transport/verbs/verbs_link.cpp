#include "transport/verbs/verbs_link.hpp"

#include <sys/socket.h>

#include <algorithm>

#include "transport/credit_link.hpp"
#include "transport/loop/watched_file.hpp"

namespace paceline {
namespace {

using verbs::receive_depth;
using verbs::Request;
using verbs::send_depth;
using Access = verbs::Domain::Access;

// A request's id is its number in the send queue, or this bit and a cell. It is never a pointer, and it tells the
// two apart even in a failed completion, whose opcode is not valid.
constexpr std::uint64_t receive_bit = std::uint64_t{1} << 63;
// Receives are returned with other frames, or alone once this many are owed. The peer's last one is kept for such a
// frame; otherwise both sides could be left owing credits that neither can send.
constexpr std::uint32_t credit_threshold = receive_depth / 2;
// Hardware frees send slots only up to a completion that was polled, so even small frames ask for one now and then.
constexpr std::uint32_t most_unsignalled = send_depth / 4;
constexpr std::size_t completion_batch = 16;

struct Cells {
  std::array<Cell, send_depth> sends;
  std::array<Cell, receive_depth> receives;
};

Access access_to(const Arena& arena) {
  return arena.sharing() == Sharing::write ? Access::remote_write : Access::source;
}

class VerbsLink final : public CreditLink {
 public:
  VerbsLink(boost::asio::io_context& loop, std::unique_ptr<verbs::QueuePair> queue_pair, File socket,
            bool connected_first, LinkInfo info)
      : CreditLink(loop, std::move(info), Landing::written_into_inbox),
        arena_(Arena::allocate(sizeof(Cells), Sharing::none)),
        cells_(*reinterpret_cast<Cells*>(arena_->span().data)),
        cells_region_(
            queue_pair->domain().register_memory(std::as_writable_bytes(std::span(&cells_, 1)), Access::local_write)),
        queue_pair_(std::move(queue_pair)),
        events_(loop, File::duplicate(queue_pair_->event_descriptor()), *this),
        faults_(loop, File::duplicate(queue_pair_->fault_descriptor()), *this),
        socket_(loop, std::move(socket), *this),
        may_send_(connected_first),
        must_greet_(connected_first) {
    for (std::uint32_t cell = 0; cell < receive_depth; ++cell) post_receive(cell);
    queue_pair_->on_fault = [this](const std::string& what_happened) {
      if (!hung_up()) fail(running_error("RDMA port {} {}", queue_pair_->port_name(), what_happened));
    };
  }

  // With nvidia-peermem loaded, a GPU's address registers as any other does.
  Reach reach(Arena& on_device) override {
    if (!queue_pair_) return {DevicePath::staging, "the link has ended"};
    auto& domain = queue_pair_->domain();
    auto& registration = on_device.registration(&domain);
    std::string why;
    try {
      if (!registration && on_device.file()) {
        const auto region =
            domain.register_dma_buf(on_device.file().get(), on_device.span().view(), access_to(on_device));
        region->is_dma_buf = true;
        registration = region;
      }
    } catch (const Error& error) {
      why = fmt::format("dma-buf: {}", error.what());
    }
    try {
      return {region_of(on_device).is_dma_buf ? DevicePath::dma_buf : DevicePath::peermem, why};
    } catch (const Error& error) {
      return {DevicePath::staging, fmt::format("{}{}nvidia-peermem: {}, so see whether that kernel module is loaded",
                                               why, why.empty() ? "" : "; ", error.what())};
    }
  }

 private:
  // The link holds every arena that it has used, so none is deregistered under a request.
  const verbs::Region& region_of(Arena& arena) {
    auto& registration = arena.registration(&queue_pair_->domain());
    if (!registration) registration = queue_pair_->domain().register_memory(arena.span().view(), access_to(arena));
    if (std::ranges::find(used_, &arena, &std::shared_ptr<Arena>::get) == used_.end()) {
      used_.push_back(arena.shared_from_this());
    }
    return *static_cast<verbs::Region*>(registration.get());
  }

  RemoteSpan publish(LocalSpan span) override {
    if (span.bytes == 0) return {};
    return {.key = region_of(*span.arena).remote_key, .base = reinterpret_cast<std::uintptr_t>(span.data)};
  }

  void post_receive(std::uint64_t cell) {
    queue_pair_->post_receive({.kind = Request::Kind::receive,
                               .id = receive_bit | cell,
                               .memory = std::as_writable_bytes(std::span(&cells_.receives[cell], 1)),
                               .local_key = cells_region_->local_key});
  }

  bool transmit() override {
    if (!may_send_ || hung_up()) return false;
    std::size_t count = 0;
    for (; posted_ - completed_ < send_depth && next_request(chain_[count]); ++count) chain_[count].id = posted_++;
    if (count == 0) return false;
    if (awaited_ > 0 || sending_ != nullptr || posted_ - signalled_ >= most_unsignalled) {
      chain_[count - 1].signalled = true;
      signalled_ = posted_;
    }
    queue_pair_->post_sends(std::span(chain_).first(count));
    for (; copied_ > 0; --copied_) frame_sent();
    return true;
  }

  // A small frame has been copied, so its sender need not hear of the card, unless that would overtake another frame.
  // The goodbye must have arrived before we hang up.
  void end_frame(const Frame& frame) {
    const bool is_awaited = awaited_ > 0 || !is_small(frame) || must_arrive_ || frame.type == FrameType::goodbye;
    ends_frame_[posted_ % send_depth] = is_awaited;
    ++(is_awaited ? awaited_ : copied_);
  }

  bool next_request(Request& request) {
    if (sending_ == nullptr && has_frame() && peer_receives_ > 1) {
      Done& done = take_frame();
      sending_ = &done.notes;
      must_arrive_ = done.must_outlive_cut;
      --peer_receives_;
      written_ = is_small(sending_->frame) ? sending_->frame.bytes : 0;
    }
    if (sending_ != nullptr && written_ < sending_->frame.bytes) {
      request = write_request();
    } else if (sending_ != nullptr) {
      request = send_request(sending_->frame, is_small(sending_->frame) ? sending_->payload : LocalSpan{});
      end_frame(sending_->frame);
      sending_ = nullptr;
    } else if ((owed_receives_ >= credit_threshold || must_greet_) && peer_receives_ > 0) {
      --peer_receives_;
      request = send_request({}, {});
    } else {
      return false;
    }
    return true;
  }

  Request write_request() {
    const auto offset = written_;
    const auto bytes = std::min<std::size_t>(sending_->frame.bytes - offset, queue_pair_->max_message_bytes());
    written_ += bytes;
    return {.kind = Request::Kind::write,
            .memory = {sending_->payload.data + offset, bytes},
            .local_key = region_of(*sending_->payload.arena).local_key,
            .remote_key = sending_->target.key,
            .remote_address = sending_->target.base + sending_->target.offset + offset};
  }

  Request send_request(const Frame& frame, LocalSpan payload) {
    must_greet_ = false;
    Cell& cell = cells_.sends[posted_ % send_depth];
    cell.frame = frame;
    cell.frame.freed_receives = static_cast<std::uint16_t>(std::exchange(owed_receives_, 0));
    std::copy_n(payload.data, payload.bytes, cell.payload.data());
    const auto bytes = sizeof(Frame) + payload.bytes;
    return {.kind = Request::Kind::send,
            .inlined = bytes <= queue_pair_->max_inline_bytes(),
            .memory = {reinterpret_cast<std::byte*>(&cell), bytes},
            .local_key = cells_region_->local_key};
  }

  bool receive() override {
    if (events_.take_readable() && queue_pair_->take_events()) armed_ = false;
    if (socket_.take_readable()) read_socket();
    // The card's word explains more than the end of the socket, which the same fault at the peer may have caused.
    if (faults_.take_readable() || socket_ended_) queue_pair_->take_faults();
    if (take_completions()) return true;
    // On iWARP a send completes before it arrives, so the end of the socket can overtake the goodbye.
    if (socket_ended_ && (heard_goodbye() || !peer_is_polite_)) on_hang_up();
    return false;
  }

  bool take_completions() {
    std::array<verbs::Completion, completion_batch> completions;
    const auto count = queue_pair_->poll(completions);
    for (const auto& completion : std::span(completions).first(count)) {
      if (failed()) break;
      // Nothing is in flight once we have hung up, and on iWARP the peer's teardown flushes our receives.
      if (completion.failure != nullptr && hung_up()) {
        on_hang_up();
        break;
      }
      if (completion.failure != nullptr) {
        queue_pair_->take_faults();
        throw running_error("an RDMA transfer on {} failed: {}", queue_pair_->port_name(), completion.failure);
      }
      if ((completion.id & receive_bit) != 0) {
        on_receive(completion.id & ~receive_bit, completion.bytes);
      } else {
        on_sent_through(completion.id);
      }
    }
    return count > 0;
  }

  void on_sent_through(std::uint64_t id) {
    check(id >= completed_ && id < posted_, "sends complete in order");
    for (; completed_ <= id; ++completed_) {
      if (!std::exchange(ends_frame_[completed_ % send_depth], false)) continue;
      --awaited_;
      frame_sent();
    }
  }

  void on_receive(std::uint64_t index, std::size_t bytes) {
    const Cell& cell = cells_.receives[index];
    const Frame frame = cell.frame;
    peer_receives_ += frame.freed_receives;
    if (bytes != sizeof(Frame) + (is_small(frame) ? frame.bytes : 0) || peer_receives_ > receive_depth) {
      throw running_error("it sent a malformed frame");
    }
    const auto place = landing_place(frame);
    if (is_small(frame)) std::copy_n(cell.payload.data(), place.size(), place.data());
    post_receive(index);
    ++owed_receives_;
    may_send_ = true;
    deliver(frame, place);
  }

  void read_socket() {
    std::byte word{};
    const auto count = ::recv(socket_.get(), &word, 1, 0);
    peer_is_polite_ = count > 0;
    socket_ended_ = count >= 0 || !would_block();
    if (!socket_ended_) socket_.watch_readable();
  }

  // Arming covers only completions that come after it, so the queue is polled once more before we sleep.
  bool await_events() override {
    if (!armed_) {
      queue_pair_->arm();
      armed_ = true;
      return false;
    }
    events_.watch_readable();
    faults_.watch_readable();
    if (!socket_ended_) socket_.watch_readable();
    return true;
  }

  // A byte ends the stream, so that the peer can tell this from our death.
  void hang_up() override { ::send(socket_.get(), "", 1, MSG_NOSIGNAL); }

  // Destroying the queue pair stops the device, whatever was posted. Awaiting a flush instead could hang: a chain
  // that was accepted in part may hold no signalled request.
  void release() noexcept override {
    events_.close();
    faults_.close();
    queue_pair_.reset();
    socket_.close();
  }

  // The queue pair is destroyed first, and the memory last.
  std::shared_ptr<Arena> arena_;
  Cells& cells_;
  std::shared_ptr<verbs::Region> cells_region_;
  std::vector<std::shared_ptr<Arena>> used_;
  std::unique_ptr<verbs::QueuePair> queue_pair_;
  WatchedFile events_;
  WatchedFile faults_;
  WatchedFile socket_;
  bool armed_ = false;
  bool socket_ended_ = false;
  bool peer_is_polite_ = false;

  // On iWARP the side that connected must send first.
  bool may_send_;
  bool must_greet_;

  std::uint64_t posted_ = 0;
  std::uint64_t signalled_ = 0;
  std::uint64_t completed_ = 0;
  std::uint32_t copied_ = 0;   // Frames of this chain that are sent once it is posted.
  std::uint32_t awaited_ = 0;  // Frames that are sent once the card says so.
  std::array<Request, send_depth> chain_;
  std::array<bool, send_depth> ends_frame_{};
  const Done::Notes* sending_ = nullptr;
  bool must_arrive_ = false;
  std::uint64_t written_ = 0;

  std::uint32_t peer_receives_ = receive_depth;
  std::uint32_t owed_receives_ = 0;
};

}  // namespace

std::shared_ptr<Link> make_verbs_link(boost::asio::io_context& loop, std::unique_ptr<verbs::QueuePair> queue_pair,
                                      File socket, bool connected_first, LinkInfo info) {
  return std::make_shared<VerbsLink>(loop, std::move(queue_pair), std::move(socket), connected_first, std::move(info));
}

}  // namespace paceline

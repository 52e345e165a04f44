#include "transport/tcp/tcp_link.hpp"

#include <algorithm>

#include "transport/credit_link.hpp"
#include "transport/loop/watched_file.hpp"
#include "transport/tcp/socket_calls.hpp"

namespace paceline {
namespace {

// Frames in one system call, each a head and a payload.
constexpr std::size_t write_batch = 16;
// Reads in one turn, so that a busy link starves no other.
constexpr int read_batch = 4;

class TcpLink final : public CreditLink {
 public:
  TcpLink(boost::asio::io_context& loop, File socket, LinkInfo info, std::unique_ptr<TlsSession> tls)
      : CreditLink(loop, std::move(info), Landing::read_into_inbox),
        socket_(loop, std::move(socket), *this),
        tls_(std::move(tls)) {
    if (tls_) tls_->read_ahead();
  }

 private:
  bool transmit() override {
    bool moved = false;
    while (true) {
      for (; taken_ < write_batch && has_frame(); ++taken_) (void)take_frame();
      if (taken_ == 0) return moved;
      const auto written = write_some();
      moved |= written > 0;
      for (written_ += written; taken_ > 0; --taken_) {
        const auto size = sizeof(Frame) + oldest_in_flight()->notes.payload.bytes;
        if (written_ < size) return moved;
        written_ -= size;
        frame_sent();
      }
    }
  }

  std::size_t write_some() {
    std::array<iovec, 2 * write_batch> parts;  // NOLINT(*-member-init)
    std::size_t count = 0;
    auto skip = written_;
    const auto add = [&](void* data, std::size_t bytes) {
      if (bytes > skip) parts[count++] = {static_cast<std::byte*>(data) + skip, bytes - skip};
      skip -= std::min(skip, bytes);
    };
    for (Done* done = oldest_in_flight(); done != nullptr; done = done->notes.next) {
      add(&done->notes.frame, sizeof(Frame));
      add(done->notes.payload.data, done->notes.payload.bytes);
    }
    const auto filled = std::span(parts).first(count);
    return tls_ ? tls_->send(filled) : send_some(socket_.get(), filled);
  }

  // Each read asks for the rest of the current payload and for the head of the next frame, and never for more.
  bool receive() override {
    for (int reads = 0; reads < read_batch; ++reads) {
      if (stream_ended_ || failed()) return reads > 0;
      std::array<iovec, 2> parts{{{payload_.data() + payload_read_, payload_.size() - payload_read_},
                                  {reinterpret_cast<std::byte*>(&next_) + next_read_, sizeof next_ - next_read_}}};
      const auto wanted = std::span(parts).subspan(parts[0].iov_len == 0 ? 1 : 0);
      const auto read = tls_ ? tls_->receive(wanted) : receive_some(socket_.get(), wanted);
      if (!read) return reads > 0;
      if (*read == 0) {
        stream_ended_ = true;
        on_hang_up();
        return true;
      }
      const auto of_payload = std::min(*read, parts[0].iov_len);
      payload_read_ += of_payload;
      next_read_ += *read - of_payload;
      if (of_payload > 0 && payload_read_ == payload_.size()) finish_frame();
      if (next_read_ < sizeof next_) return true;  // A short read: the socket is empty.
      if (!failed()) begin_frame();
    }
    return true;
  }

  void begin_frame() {
    current_ = next_;
    next_read_ = 0;
    payload_ = landing_place(current_);
    if (payload_.empty()) finish_frame();
  }

  void finish_frame() {
    payload_read_ = 0;
    deliver(current_, std::exchange(payload_, {}));
  }

  bool await_events() override {
    if (!stream_ended_) socket_.watch_readable();
    if (taken_ > 0) socket_.watch_writable();
    return true;
  }

  RemoteSpan publish(LocalSpan /*span*/) override { return {}; }
  void hang_up() override { ::shutdown(socket_.get(), SHUT_WR); }
  void release() noexcept override { socket_.close(); }

  WatchedFile socket_;
  std::unique_ptr<TlsSession> tls_;

  std::size_t taken_ = 0;    // Frames in flight.
  std::size_t written_ = 0;  // Bytes of the oldest of them.

  Frame current_;
  std::span<std::byte> payload_;
  std::size_t payload_read_ = 0;
  Frame next_;
  std::size_t next_read_ = 0;
  bool stream_ended_ = false;
};

}  // namespace

std::shared_ptr<Link> make_tcp_link(boost::asio::io_context& loop, File socket, LinkInfo info,
                                    std::unique_ptr<TlsSession> tls) {
  return std::make_shared<TcpLink>(loop, std::move(socket), std::move(info), std::move(tls));
}

}  // namespace paceline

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
// Up to about here, copying a payload out of a buffer costs less than a read of its own.
constexpr std::size_t read_ahead_bytes = std::size_t{8} << 10;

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
    return tls_ ? tls_->send(filled) : send_in_clear(filled);
  }

  // For few bytes, copying them into one piece costs less than the kernel's reading of a list.
  std::size_t send_in_clear(std::span<const iovec> parts) {
    std::array<std::byte, sizeof(Cell)> joined;  // NOLINT(*-member-init)
    std::size_t bytes = 0;
    for (const iovec& part : parts) {
      if (part.iov_len > joined.size() - bytes) return send_some(socket_.get(), parts);
      std::memcpy(&joined[bytes], part.iov_base, part.iov_len);
      bytes += part.iov_len;
    }
    const iovec whole{joined.data(), bytes};
    return send_some(socket_.get(), {&whole, 1});
  }

  // Each read asks for the rest of the current payload, and for the head of the next frame. Only after a short payload
  // does it ask for more, so a stream of chunks lands where it belongs without a copy.
  bool receive() override {
    for (int reads = 0; reads < read_batch; ++reads) {
      if (stream_ended_ || failed()) return reads > 0;
      const auto room = (reads_ahead_ ? buffer_.size() : sizeof(Frame)) - buffered_;
      const std::array<iovec, 2> parts{
          {{payload_.data() + payload_read_, payload_.size() - payload_read_}, {buffer_.data() + buffered_, room}}};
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
      buffered_ += *read - of_payload;
      if (of_payload > 0 && payload_read_ == payload_.size()) finish_frame();
      take_buffered();
      if (*read - of_payload < room) return true;  // A short read: the socket is empty.
    }
    return true;
  }

  // Leaves at most the start of a head.
  void take_buffered() {
    auto rest = std::span(buffer_).first(buffered_);
    while (rest.size() >= sizeof(Frame) && !failed()) {
      std::memcpy(static_cast<void*>(&current_), rest.data(), sizeof(Frame));
      payload_ = landing_place(current_);
      if (!payload_.empty()) reads_ahead_ = payload_.size() <= read_ahead_bytes;
      payload_read_ = std::min(payload_.size(), rest.size() - sizeof(Frame));
      std::copy_n(rest.data() + sizeof(Frame), payload_read_, payload_.data());
      rest = rest.subspan(sizeof(Frame) + payload_read_);
      if (payload_read_ == payload_.size()) finish_frame();
    }
    std::memmove(buffer_.data(), rest.data(), rest.size());
    buffered_ = rest.size();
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
  std::array<std::byte, sizeof(Frame) + read_ahead_bytes> buffer_{};
  std::size_t buffered_ = 0;
  bool reads_ahead_ = true;
  bool stream_ended_ = false;
};

}  // namespace

std::shared_ptr<Link> make_tcp_link(boost::asio::io_context& loop, File socket, LinkInfo info,
                                    std::unique_ptr<TlsSession> tls) {
  return std::make_shared<TcpLink>(loop, std::move(socket), std::move(info), std::move(tls));
}

}  // namespace paceline

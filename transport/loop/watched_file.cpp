#include "transport/loop/watched_file.hpp"

#include <boost/asio/posix/basic_stream_descriptor.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/use_awaitable.hpp>

#include "transport/loop/handler_memory.hpp"

namespace paceline {

namespace asio = boost::asio;

// The type-erased default executor would allocate for each completion.
using Descriptor = asio::posix::basic_stream_descriptor<asio::io_context::executor_type>;

struct WatchedFile::Watches {
  struct Watch {
    HandlerMemory memory{};
    bool pending = false;
  };

  void start(Watch& watch, Descriptor::wait_type event, Pollable& owner, bool* fired) {
    if (std::exchange(watch.pending, true)) return;
    descriptor.async_wait(event, placed_in(watch.memory, [&watch, fired, alive = owner.shared_from_this()](
                                                             boost::system::error_code /*closed*/) {
                            watch.pending = false;
                            if (fired != nullptr) *fired = true;
                            alive->wake();
                          }));
  }

  Descriptor descriptor;
  Watch read;
  Watch write;
};

WatchedFile::WatchedFile(asio::io_context& loop, File file, Pollable& owner)
    : owner_(owner), descriptor_(file.get()), watches_(new Watches{.descriptor = Descriptor(loop, file.release())}) {
  watches_->descriptor.non_blocking(true);
}

WatchedFile::~WatchedFile() { close(); }

void WatchedFile::watch_readable() { watches_->start(watches_->read, Descriptor::wait_read, owner_, &readable_); }
void WatchedFile::watch_writable() { watches_->start(watches_->write, Descriptor::wait_write, owner_, nullptr); }

// Asio's own close would leave the descriptor in the epoll set if it has a duplicate, and would make that blocking.
void WatchedFile::close() noexcept {
  if (std::exchange(descriptor_, -1) >= 0) ::close(watches_->descriptor.release());
}

asio::awaitable<void> readable_by(asio::io_context& loop, int descriptor, Instant deadline) {
  Descriptor borrowed(loop, File::duplicate(descriptor).release());
  const auto time = real_time(loop);
  const auto alarm = time->set_alarm(deadline - time->now(), [&borrowed] { borrowed.cancel(); });
  boost::system::error_code late;
  co_await borrowed.async_wait(Descriptor::wait_read, asio::redirect_error(asio::use_awaitable, late));
  ::close(borrowed.release());
}

}  // namespace paceline

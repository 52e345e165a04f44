#pragma once

#include <memory>

#include <boost/asio/awaitable.hpp>

#include "transport/file.hpp"
#include "transport/loop/poller.hpp"
#include "transport/loop/time_source.hpp"

namespace paceline {

/// A non-blocking descriptor that wakes its owner, of which it must be a member. A watch allocates nothing, fires
/// once, and keeps the owner alive until then.
class WatchedFile {
 public:
  WatchedFile(boost::asio::io_context& loop, File file, Pollable& owner);
  WatchedFile(const WatchedFile&) = delete;
  WatchedFile& operator=(const WatchedFile&) = delete;
  ~WatchedFile();

  [[nodiscard]] int get() const { return descriptor_; }

  void watch_readable();
  void watch_writable();
  /// Whether watch_readable has fired since the last call.
  [[nodiscard]] bool take_readable() { return std::exchange(readable_, false); }
  /// Ends the watches too.
  void close() noexcept;

 private:
  struct Watches;

  Pollable& owner_;
  int descriptor_;
  bool readable_ = false;
  std::unique_ptr<Watches> watches_;
};

/// Waits until `descriptor` can be read, or until `deadline`.
boost::asio::awaitable<void> readable_by(boost::asio::io_context& loop, int descriptor, Instant deadline);

}  // namespace paceline

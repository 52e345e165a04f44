#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <utility>

#include "base/errors.hpp"

namespace paceline {

/// Owns a file descriptor.
class File {
 public:
  File() = default;
  explicit File(int descriptor) : descriptor_(descriptor) {}
  File(File&& other) noexcept : descriptor_(other.release()) {}
  File& operator=(File&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~File() {
    if (descriptor_ >= 0) ::close(descriptor_);
  }

  /// Takes what a system call returned, and throws if that was a failure.
  [[nodiscard]] static File opened(int result, const char* action) {
    if (result < 0) throw running_error("cannot {}: {}", action, errno_text());
    return File(result);
  }
  [[nodiscard]] static File duplicate(int descriptor) {
    return opened(::fcntl(descriptor, F_DUPFD_CLOEXEC, 0), "duplicate a descriptor");
  }

  [[nodiscard]] int get() const { return descriptor_; }
  [[nodiscard]] int release() { return std::exchange(descriptor_, -1); }
  explicit operator bool() const { return descriptor_ >= 0; }

 private:
  int descriptor_ = -1;
};

/// Whether a non-blocking call that just failed only had nothing to do.
[[nodiscard]] inline bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace paceline

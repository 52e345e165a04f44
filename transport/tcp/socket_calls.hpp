#pragma once

#include <sys/socket.h>
#include <sys/uio.h>

#include <optional>
#include <span>

#include "transport/file.hpp"

/// Calls on a stream socket that never block. They throw Error.
namespace paceline {

[[nodiscard]] inline msghdr message_with(std::span<const iovec> parts) {
  return {.msg_iov = const_cast<iovec*>(parts.data()),
          .msg_iovlen = static_cast<decltype(msghdr::msg_iovlen)>(parts.size())};
}

/// Returns how many bytes the socket took.
[[nodiscard]] inline std::size_t send_some(int socket, std::span<const iovec> parts) {
  const msghdr message = message_with(parts);
  const auto count = parts.size() == 1
                         ? ::send(socket, parts[0].iov_base, parts[0].iov_len, MSG_NOSIGNAL | MSG_DONTWAIT)
                         : ::sendmsg(socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
  if (count >= 0) return static_cast<std::size_t>(count);
  // The peer's last words may still wait to be read, so a broken connection is for the reading side to report.
  if (would_block() || errno == EPIPE || errno == ECONNRESET) return 0;
  throw running_error("cannot send: {}", errno_text());
}

/// Returns 0 at the end of the stream, and nothing if no byte has come.
[[nodiscard]] inline std::optional<std::size_t> receive_some(int socket, std::span<const iovec> parts) {
  msghdr message = message_with(parts);
  const auto count = parts.size() == 1 ? ::recv(socket, parts[0].iov_base, parts[0].iov_len, MSG_DONTWAIT)
                                       : ::recvmsg(socket, &message, MSG_DONTWAIT);
  if (count >= 0) return static_cast<std::size_t>(count);
  if (would_block()) return std::nullopt;
  if (errno == ECONNRESET) return 0;
  throw running_error("cannot receive: {}", errno_text());
}

}  // namespace paceline

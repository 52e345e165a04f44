#include "transport/shm/local_socket.hpp"

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>

#include "base/close_on_fork.hpp"

namespace paceline::local_socket {
namespace {

constexpr int socket_flags = SOCK_NONBLOCK | SOCK_CLOEXEC;

template <class Call>
File open_with(const std::string& name, Call call, const char* failure) {
  const auto open = [] { return ::socket(AF_UNIX, SOCK_SEQPACKET | socket_flags, 0); };
  auto socket = File::opened(close_on_fork(open), "open a Unix socket");
  sockaddr_un address{.sun_family = AF_UNIX};
  const auto length = name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  if (call(socket.get(), reinterpret_cast<sockaddr*>(&address), size) != 0) throw Error(failure, Error::Kind::input);
  return socket;
}

// One word, with room for one descriptor.
struct Packet {
  explicit Packet(std::uint64_t value) : word(value) {}
  Packet(const Packet&) = delete;
  Packet& operator=(const Packet&) = delete;

  std::uint64_t word;
  alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(sizeof(int))> control{};
  iovec part{&word, sizeof word};
  msghdr message{.msg_iov = &part, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
};

}  // namespace

File listen(const std::string& name) {
  const auto bind_and_listen = [](int socket, const sockaddr* address, socklen_t size) {
    return ::bind(socket, address, size) != 0 ? -1 : ::listen(socket, 1);
  };
  return open_with(name, bind_and_listen, "cannot listen on a Unix socket");
}

File connect(const std::string& name) { return open_with(name, ::connect, "the peer is on another host"); }

File accept(const File& listener) {
  const auto open = [&] { return ::accept4(listener.get(), nullptr, nullptr, socket_flags); };
  return File::opened(close_on_fork(open), "accept on a Unix socket");
}

bool send(int socket, std::uint64_t word, int file) {
  Packet packet(word);
  if (file < 0) {
    packet.message.msg_controllen = 0;
  } else {
    auto* rights = reinterpret_cast<cmsghdr*>(packet.control.data());
    rights->cmsg_len = CMSG_LEN(sizeof file);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &file, sizeof file);
  }
  return ::sendmsg(socket, &packet.message, MSG_NOSIGNAL) == sizeof word;
}

Received receive(int socket) {
  Packet packet(0);
  auto size = ::recvmsg(socket, &packet.message, MSG_CMSG_CLOEXEC);
  // A peer that died with words unread is reported once, ahead of the words that it sent.
  if (size < 0 && errno == ECONNRESET) size = ::recvmsg(socket, &packet.message, MSG_CMSG_CLOEXEC);
  if (size < 0 && would_block()) return {};
  if (size <= 0) return {.status = Received::Status::ended};
  if ((packet.message.msg_flags & MSG_CTRUNC) != 0) {
    throw running_error("this process has too many files open to take its memory; raise `ulimit -n`");
  }
  int file = -1;
  const cmsghdr* rights = CMSG_FIRSTHDR(&packet.message);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) std::memcpy(&file, CMSG_DATA(rights), sizeof file);
  return {.status = Received::Status::word, .word = packet.word, .file = File(file)};
}

}  // namespace paceline::local_socket

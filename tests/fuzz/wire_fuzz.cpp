// The first byte picks the parser: control messages, a TCP link's frames, or the handshake.

#include <sys/socket.h>

#include <boost/asio/co_spawn.hpp>

#include "runtime/wire/control.hpp"
#include "transport/handshake.hpp"
#include "transport/tcp/tcp_link.hpp"

namespace paceline {
namespace {

// What decodes must also encode to something that decodes to the same.
void fuzz_control(std::string_view bytes) {
  std::optional<Control> message;
  try {
    message = decode_control(bytes);
  } catch (const Error&) {
    return;
  }
  const auto again = encode(*message);
  check(encode(decode_control(again)) == again, "a message survives the wire");
}

struct Sink final : Receiver {
  void on_message(const Header& /*header*/, Lease lease) override {
    for (const std::byte byte : lease.bytes()) sum = sum ^ byte;
    if (sum == std::byte{1}) held.push_back(std::move(lease));
  }
  void on_failure(const Error& /*error*/) override { ended = true; }

  std::byte sum{};
  std::vector<Lease> held;
  bool ended = false;
};

void fuzz_frames(std::string_view bytes) {
  std::array<int, 2> ends{};
  check(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0, "sockets can be made");
  const File ours(ends[0]);
  check(::write(ours.get(), bytes.data(), bytes.size()) == std::ssize(bytes), "the socket takes the input");
  ::shutdown(ours.get(), SHUT_WR);

  boost::asio::io_context loop;
  const auto arena = Arena::allocate(4096, Sharing::write);
  UnwatchedDone transfer;
  Sink sink;
  const auto link = make_tcp_link(loop, File(ends[1]), {});
  link->open_inbox(0, {4, 100});
  link->open_inbox(1, {2, 2000});
  (void)link->expose(arena->span());
  link->lend({.lane = 1}, arena->span().subspan(0, 1500), transfer);
  link->start(sink);
  while (!sink.ended) check(loop.run_one() > 0, "a link whose stream has ended ends");
  loop.poll();
}

// It stays before the secret is proved, where any stranger can reach.
void fuzz_handshake(std::string_view bytes) {
  boost::asio::io_context loop;
  std::array<int, 2> ends{};
  check(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0, "sockets can be made");
  const File strangers(ends[0]);
  (void)::send(ends[0], bytes.data(), bytes.size(), MSG_DONTWAIT);
  ::shutdown(ends[0], SHUT_WR);
  const auto time = real_time(loop);
  SocketStream stream({loop, boost::asio::ip::tcp::v4(), ends[1]}, *time);
  static const Secret secret(Secret::random_text(), "the test");
  Handshake handshake(loop, stream, {secret}, {}, {});
  boost::asio::co_spawn(loop, handshake.accept(), [&](const std::exception_ptr& failure, const auto& /*link*/) {
    check(failure != nullptr, "no stranger gets a link");
    loop.stop();
  });
  loop.run();
}

}  // namespace
}  // namespace paceline

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  if (size == 0) return 0;
  const std::string_view rest(reinterpret_cast<const char*>(bytes) + 1, size - 1);
  if (bytes[0] % 3 == 0) paceline::fuzz_control(rest);
  if (bytes[0] % 3 == 1) paceline::fuzz_frames(rest);
  if (bytes[0] % 3 == 2) paceline::fuzz_handshake(rest);
  return 0;
}

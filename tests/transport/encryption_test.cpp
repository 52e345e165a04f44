// What a link looks like to whoever stands between its ends.

#include <sys/socket.h>

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/asio/write.hpp>

#include "tests/support/expect_error.hpp"
#include "tests/transport/link_rig.hpp"
#include "transport/tcp/tcp_link.hpp"

namespace paceline::test {
namespace {

namespace asio = boost::asio;

class Forwarded : public LinkRig {
 protected:
  using Socket = asio::ip::tcp::socket;

  // Through a port forwarder on loopback, which could as well be a tunnel to another host.
  void open(Encryption connecting, Encryption listening) {
    network_a = host_network(loop, {secret, connecting}, {});
    network_b = host_network(loop, {secret, listening}, {});
    const auto listener = network_b->listen({"127.0.0.1"}, Transport::tcp, [this](auto link) { b.link = link; });
    asio::ip::tcp::acceptor acceptor(loop, {asio::ip::address_v4::loopback(), 0});
    spawn(forward(acceptor, listener->address().port));
    spawn(connect_to(acceptor.local_endpoint().port()));
    run_until([this] { return a.link && b.link; });
    start();
  }

  awaitable<void> connect_to(std::uint16_t port) {
    const Address address{"127.0.0.1", port};
    a.link = co_await network_a->connect(address, Transport::tcp);
  }

  awaitable<void> forward(asio::ip::tcp::acceptor& acceptor, std::uint16_t port) {
    const auto near = std::make_shared<Socket>(loop);
    co_await acceptor.async_accept(*near, asio::use_awaitable);
    const auto far = std::make_shared<Socket>(loop);
    far->connect({asio::ip::address_v4::loopback(), port});
    spawn(pass_on(near, far, true));
    spawn(pass_on(far, near, false));
  }

  awaitable<void> pass_on(std::shared_ptr<Socket> from, std::shared_ptr<Socket> to, bool is_watched) {
    std::string bytes(1 << 16, '\0');
    boost::system::error_code error;
    while (!error) {
      const auto count =
          co_await from->async_read_some(asio::buffer(bytes), asio::redirect_error(asio::use_awaitable, error));
      if (error) break;
      if (is_watched && flips_at - seen.size() < count) bytes[flips_at - seen.size()] ^= 1;
      if (is_watched) seen.append(bytes, 0, count);
      co_await asio::async_write(*to, asio::buffer(bytes, count), asio::redirect_error(asio::use_awaitable, error));
    }
    (void)to->shutdown(Socket::shutdown_send, error);
  }

  bool shows_a_payload(Encryption connecting, Encryption listening) {
    seen.clear();
    open(connecting, listening);
    const auto source = patterned(100, Sharing::read);
    b.link->open_inbox(1, {1, source.bytes});
    a.lend(1, 0, source);
    run_until([this] { return !b.messages.empty(); });
    EXPECT_EQ(b.messages[0].bytes, copy_of(source));
    const bool shows = seen.find({reinterpret_cast<const char*>(source.data), source.bytes}) != std::string::npos;
    EXPECT_EQ(a.link->info().is_encrypted, !shows);
    TearDown();
    return shows;
  }

  std::string seen;  // From a to b.
  std::size_t flips_at = std::string::npos;
};

TEST_F(Forwarded, PayloadsShowOnlyIfBothEndsTurnEncryptionOff) {
  EXPECT_FALSE(shows_a_payload(Encryption::automatic, Encryption::automatic));
  EXPECT_FALSE(shows_a_payload(Encryption::off, Encryption::automatic));
  EXPECT_FALSE(shows_a_payload(Encryption::automatic, Encryption::off));
  EXPECT_TRUE(shows_a_payload(Encryption::off, Encryption::off));
}

TEST_F(Forwarded, EachSideKnowsWhichAddressWasChanged) {
  open(Encryption::automatic, Encryption::automatic);
  EXPECT_TRUE(a.link->info().is_behind_nat && a.link->info().is_forwarded);
  TearDown();
  ASSERT_EQ(dial(Transport::tcp, Transport::tcp), "");
  EXPECT_FALSE(a.link->info().is_behind_nat || a.link->info().is_forwarded || a.link->info().is_remote ||
               a.link->info().is_encrypted);
}

TEST_F(Forwarded, AFlippedBitFailsTheLinkAndNoWrongByteLands) {
  constexpr std::size_t bytes = 100'000;
  // A record's type, version and length, a frame's head, and its payload.
  for (const std::size_t offset : {0, 2, 4, 10, 200, 50'000, 99'999}) {
    seen.clear();
    flips_at = std::string::npos;
    open(Encryption::automatic, Encryption::automatic);
    const auto source = patterned(bytes, Sharing::read, 1);
    const auto target = patterned(bytes, Sharing::write, 2);
    const auto before = copy_of(target);
    flips_at = seen.size() + offset;
    a.put(0, source, b.link->expose(target));
    run_until([this] { return b.failure || !b.messages.empty(); });
    EXPECT_THAT(b.failure.value_or(""), HasSubstr("was changed on the way")) << offset;
    EXPECT_TRUE(b.messages.empty());
    const auto landed = std::ranges::mismatch(target.view(), source.view()).in1 - target.view().begin();
    EXPECT_LE(static_cast<std::size_t>(landed), offset);
    EXPECT_TRUE(std::equal(before.begin() + landed, before.end(), target.data + landed));
    TearDown();
  }
}

using Encrypted = LinkRig;

TEST_F(Encrypted, OnRefusesRdma) {
  network_a = host_network(loop, {secret, Encryption::on}, {});
  EXPECT_THAT(dial(Transport::rdma, Transport::rdma), HasSubstr("encryption is on, which cannot cover RDMA"));
}

// Two sessions that have shaken hands.
struct TlsPair {
  explicit TlsPair(const Secret& secret, std::uint64_t records_per_key = TlsSession::most_records_per_key) {
    std::array<int, 2> ends{};
    check(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0, "sockets can be made");
    sockets = {File(ends[0]), File(ends[1])};
    sender = std::make_unique<TlsSession>(ends[0], secret, true, records_per_key);
    receiver = std::make_unique<TlsSession>(ends[1], secret, false);
    while (!sender->shake_hands()) (void)receiver->shake_hands();
    check(receiver->shake_hands(), "a handshake has three flights");
  }

  void send(std::string bytes) const {
    const iovec part{bytes.data(), bytes.size()};
    EXPECT_EQ(sender->send({&part, 1}), bytes.size());
  }

  std::array<File, 2> sockets;
  std::unique_ptr<TlsSession> sender;
  std::unique_ptr<TlsSession> receiver;
};

TEST_F(Encrypted, AllThatOneReadBringsArrivesThoughNothingFollows) {
  constexpr std::size_t messages = 30;
  for (const std::size_t last_bytes : {1, 16'384 - 30 * 80 + 1, 120'000}) {
    TlsPair pair(secret);
    b.link = make_tcp_link(loop, std::move(pair.sockets[1]), {}, std::move(pair.receiver));
    b.holds_leases = true;  // Or returning the credits would keep the link awake.
    b.link->open_inbox(1, {messages, last_bytes});
    std::string stream;
    for (std::size_t slot = 0; slot < messages; ++slot) {
      const Frame frame{.type = FrameType::lend,
                        .slot = static_cast<std::uint8_t>(slot),
                        .lane = 1,
                        .bytes = slot + 1 == messages ? last_bytes : 0};
      stream.append(reinterpret_cast<const char*>(&frame), sizeof frame);
    }
    pair.send(stream + std::string(last_bytes, 'x'));
    b.link->start(b);
    run_until([this] { return b.messages.size() == messages; });
    EXPECT_EQ(b.messages.back().bytes, std::vector(last_bytes, std::byte{'x'}));
    TearDown();
  }
}

TEST_F(Encrypted, KeysChangeWithoutALostByte) {
  std::array<std::size_t, 2> on_the_wire{};
  for (const bool changes : {false, true}) {
    const TlsPair pair(secret, changes ? 3 : 1000);
    for (char letter = 'a'; letter <= 'j'; ++letter) pair.send({letter});
    std::string bytes(4096, '\0');
    on_the_wire[changes ? 1 : 0] = ::recv(pair.sockets[1].get(), bytes.data(), bytes.size(), MSG_PEEK);
    const iovec part{bytes.data(), bytes.size()};
    EXPECT_EQ(bytes.substr(0, pair.receiver->receive({&part, 1}).value_or(0)), "abcdefghij");
  }
  constexpr std::size_t key_update_bytes = 27;
  EXPECT_EQ(on_the_wire[1], on_the_wire[0] + 3 * key_update_bytes);
}

}  // namespace
}  // namespace paceline::test

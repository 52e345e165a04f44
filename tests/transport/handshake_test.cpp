#include "transport/handshake.hpp"

#include <arpa/inet.h>
#include <sys/socket.h>

#include "tests/support/expect_error.hpp"
#include "tests/transport/link_rig.hpp"
#include "transport/tcp/tcp_link.hpp"

namespace paceline::test {
namespace {

using testing::ElementsAre;

class Opening : public LinkRig {
 protected:
  // Sends `bytes` to a listener of ours, and waits for it to turn the connection away.
  void knock(std::string_view bytes) {
    const auto listener = network_b->listen({"127.0.0.1"}, Transport::automatic, [](auto) { ADD_FAILURE(); });
    const File socket(::socket(AF_INET, SOCK_STREAM, 0));
    const sockaddr_in address{AF_INET, htons(listener->address().port), {htonl(INADDR_LOOPBACK)}};
    ASSERT_EQ(::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
    ASSERT_EQ(::write(socket.get(), bytes.data(), bytes.size()), std::ssize(bytes));
    run_until([&] { return !log.empty(); });
  }

  // What a link with one inbox and one exposure says to `frames`.
  std::string verdict_on(const std::vector<Frame>& frames) {
    std::array<int, 2> ends{};
    check(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0, "sockets can be made");
    const File ours(ends[0]);
    b.link = make_tcp_link(loop, File(ends[1]), {});
    b.holds_leases = true;
    b.link->open_inbox(1, {2, 100});
    (void)b.link->expose(patterned(100, Sharing::write));
    b.link->start(b);
    EXPECT_GT(::write(ours.get(), frames.data(), frames.size() * sizeof(Frame)), 0);
    run_until([&] { return b.failure.has_value(); });
    auto verdict = b.failure.value_or("");
    TearDown();
    return verdict;
  }
};

TEST_F(Opening, AutoTakesTheFastestAndSaysWhy) {
  ASSERT_EQ(dial(Transport::automatic, Transport::automatic), "");
  const auto without_shm = why_no_rdma().empty() ? Transport::rdma : Transport::tcp;
  EXPECT_EQ(a.link->info().transport, PACELINE_SHM != 0 ? Transport::shm : without_shm);
  EXPECT_THAT(a.link->info().reason, HasSubstr(PACELINE_SHM != 0 ? "one host" : "no shm"));
}

TEST_F(Opening, AutoFollowsAPeerThatIsHeldToTcp) {
  ASSERT_EQ(dial(Transport::automatic, Transport::tcp), "");
  EXPECT_EQ(b.link->info().transport, Transport::tcp);
  EXPECT_THAT(a.link->info().reason, AllOf(HasSubstr("no shm"), HasSubstr("no rdma")));
}

TEST_F(Opening, ANamedTransportNeverFallsBack) {
  EXPECT_THAT(dial(Transport::tcp, Transport::shm), HasSubstr("its transport is set to shm"));
  EXPECT_THAT(dial(Transport::rdma, Transport::tcp), HasSubstr("no rdma"));
}

TEST_F(Opening, AnotherWireVersionIsNamed) {
  knock({"PACELINE\x63\0\0\0", 12});
  EXPECT_THAT(log, ElementsAre(HasSubstr(fmt::format("wire version 99 and this process {}", wire_version))));
}

TEST_F(Opening, AnotherProtocolIsTurnedAway) {
  knock("GET / HTTP/1.1\r\n\r\n");
  EXPECT_THAT(log, ElementsAre(HasSubstr("not a Paceline process")));
}

TEST_F(Opening, AnotherSecretIsRefusedOnEveryTransport) {
  network_a = host_network(loop, {Secret("what another end knows", "its own file")}, {});
  for (const auto transport : {Transport::tcp, Transport::shm, Transport::rdma}) {
    log.clear();
    EXPECT_THAT(dial(transport, transport), HasSubstr("its secret is not this process's, which comes from its own"));
    EXPECT_THAT(log, ElementsAre(AllOf(HasSubstr("from 127.0.0.1 away"), HasSubstr("its secret"))));
    EXPECT_EQ(b.link, nullptr);
  }
}

TEST(Secret, IsItsTextWithoutWhatAnEditorAdds) {
  const Secret secret("sixteen letters!", "");
  EXPECT_EQ(Secret("\xEF\xBB\xBF sixteen letters!\r\n", "").key(), secret.key());
  EXPECT_NE(Secret("sixteen letters?", "").key(), secret.key());
  EXPECT_THAT(error_of([] { return Secret("short", "X"); }), HasSubstr("the secret in X must have 16"));
}

TEST_F(Opening, ABusyPortIsNamed) {
  const auto first = network_a->listen({"127.0.0.1"}, Transport::tcp, {});
  EXPECT_THAT(error_of([&] { return network_b->listen(first->address(), Transport::tcp, {}); }),
              AllOf(HasSubstr(first->address().text()), HasSubstr("the port is busy")));
}

TEST_F(Opening, EveryNumberInAFrameIsChecked) {
  constexpr auto lend = FrameType::lend;
  constexpr auto put = FrameType::put;
  EXPECT_THAT(verdict_on({{.type = FrameType{9}}}), HasSubstr("malformed"));  // NOLINT(*EnumCastOutOfRange)
  EXPECT_THAT(verdict_on({{.type = FrameType::credit, .bytes = 1}}), HasSubstr("malformed"));
  EXPECT_THAT(verdict_on({{.type = FrameType::grant}}), HasSubstr("bad grant"));
  EXPECT_THAT(verdict_on({{.freed_lane = 1, .freed_slots = 1}}), HasSubstr("did not hold"));
  EXPECT_THAT(verdict_on({{.type = lend, .lane = 60000}}), HasSubstr("beyond the limit"));
  EXPECT_THAT(verdict_on({{.type = lend, .lane = 2}}), HasSubstr("without a credit"));
  EXPECT_THAT(verdict_on({{.type = lend, .slot = 200, .lane = 1}}), HasSubstr("without a credit"));
  EXPECT_THAT(verdict_on({{.type = lend, .lane = 1}, {.type = lend, .lane = 1}}), HasSubstr("without a credit"));
  EXPECT_THAT(verdict_on({{.type = lend, .lane = 1, .bytes = 101}}), HasSubstr("to an inbox of 100"));
  EXPECT_THAT(verdict_on({{.type = put, .region = 1, .bytes = 1}}), HasSubstr("outside"));
  EXPECT_THAT(verdict_on({{.type = put, .offset = ~std::uint64_t{0}, .bytes = 2}}), HasSubstr("outside"));
}

TEST(Arena, ThatIsRenewedIsBeyondTheReachOfAnOldMapping) {
  if (PACELINE_SHM == 0) GTEST_SKIP() << "this build has no shared memory";
  const auto arena = Arena::allocate(4096, Sharing::write);
  const float* place = arena->floats();
  const auto peers = Arena::map(arena->file(), Sharing::write);
  peers->floats()[0] = 1;
  ASSERT_EQ(*place, 1);
  arena->renew();
  peers->floats()[0] = 2;
  EXPECT_EQ(*place, 0);
  Arena::map(arena->file(), Sharing::write)->floats()[0] = 3;
  EXPECT_EQ(*place, 3);
}

TEST(Address, IsReadInEveryForm) {
  EXPECT_EQ(Address::parse("node3:7102").text(), "node3:7102");
  EXPECT_EQ(Address::parse("node3").text(), "node3:0");
  EXPECT_EQ(Address::parse(":80").text(), "127.0.0.1:80");
  EXPECT_EQ(Address::parse("::1").text(), "[::1]:0");
  EXPECT_EQ(Address::parse("[::1]:9").text(), "[::1]:9");
  for (const char* bad : {"host:", "host:65536", "host:-1", "host:8x", "[::1]9"}) {
    EXPECT_THAT(error_of([&] { return Address::parse(bad); }), HasSubstr("is not an address")) << bad;
  }
}

}  // namespace
}  // namespace paceline::test

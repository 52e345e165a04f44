// What every Link must do, on every transport.

#include <boost/asio/bind_cancellation_slot.hpp>
#include <boost/asio/cancellation_signal.hpp>
#include <boost/asio/co_spawn.hpp>

#include "tests/support/expect_error.hpp"
#include "tests/transport/link_rig.hpp"

namespace paceline::test {
namespace {

using testing::Optional;

constexpr std::size_t large = 70'001;

class Conformance : public LinkRig, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "verbs" && !why_no_rdma().empty()) GTEST_SKIP() << why_no_rdma();
    if (GetParam() == "shm" && PACELINE_SHM == 0) GTEST_SKIP() << "this build has no shared memory";
    ASSERT_NO_FATAL_FAILURE(connect());
  }

  void connect() {
    if (GetParam() == "strict_fake_verbs") {
      connect_fake();
    } else {
      const auto transport = GetParam() == "verbs" ? Transport::rdma
                             : GetParam() == "shm" ? Transport::shm
                                                   : Transport::tcp;
      if (GetParam() == "tls") network_a = host_network(loop, {secret, Encryption::on}, {});
      ASSERT_EQ(dial(transport, transport), "");
      ASSERT_EQ(a.link->info().transport, transport);
      ASSERT_EQ(b.link->info().is_encrypted, GetParam() == "tls");
    }
    start();
  }
};

// Around each limit: the fake's and the module's inline sizes less a frame, a small payload, the fake's largest
// message.
const std::vector<std::size_t> edge_sizes{0,   1,   119, 120,   121,   319,   320,  321,
                                          943, 944, 945, 16383, 16384, 16385, large};

TEST_P(Conformance, LendsArriveWholeAndInOrderAtEverySize) {
  b.link->open_inbox(1, {3, large});
  const auto source = patterned(large + 7, Sharing::read);
  for (const auto size : edge_sizes) a.lend(1, size, source.subspan(7, size));
  run_until([&] { return b.messages.size() == edge_sizes.size() && a.all_done(); });
  for (std::size_t i = 0; i < edge_sizes.size(); ++i) {
    EXPECT_EQ(b.messages[i].tag, edge_sizes[i]);
    EXPECT_EQ(b.messages[i].bytes, copy_of(source.subspan(7, edge_sizes[i])));
    EXPECT_EQ(a.transfers[i].sent, true);
  }
}

TEST_P(Conformance, APutLandsBeforeItsHeaderAndNowhereElse) {
  const auto memory = patterned(large + 100, Sharing::write, 1);
  const auto source = patterned(large, Sharing::none, 2);
  const auto target = a.link->expose(memory.subspan(10, large + 50));
  auto expected = copy_of(memory);
  a.after_message = [&] { EXPECT_EQ(copy_of(memory), expected); };
  for (const auto size : edge_sizes) {
    source.data[0] = ~source.data[0];
    std::copy_n(source.data, size, expected.begin() + 13);
    b.put(size, source.subspan(0, size), target.subspan(3, size));
    run_until([&] { return !a.messages.empty() && a.messages.back().tag == size && b.all_done(); });
    EXPECT_EQ(a.messages.back().bytes.size(), size);
  }
}

TEST_P(Conformance, APayloadMayExceedTheDevicesLargestMessage) {
  constexpr std::size_t size = (std::size_t{8} << 20) + 1;  // Soft-RoCE's limit, and one more.
  const auto source = patterned(size, Sharing::read, 3);
  const auto memory = patterned(size, Sharing::write, 4);
  b.link->open_inbox(1, {1, size});
  a.lend(1, 0, source);
  a.put(1, source, b.link->expose(memory));
  run_until([&] { return b.messages.size() == 2; });
  EXPECT_TRUE(b.messages[0].bytes == copy_of(source));
  EXPECT_TRUE(copy_of(memory) == copy_of(source));
}

TEST_P(Conformance, ALendWaitsForItsInbox) {
  a.lend(1, 5, patterned(large, Sharing::read));
  round_trip();
  EXPECT_TRUE(b.messages.empty());
  b.link->open_inbox(1, {1, large});
  run_until([&] { return b.messages.size() == 1; });
}

TEST_P(Conformance, CreditsHoldTheSenderWhileTheReceiverStalls) {
  b.holds_leases = true;
  b.link->open_inbox(1, {4, 64});
  const auto source = patterned(64, Sharing::read);
  for (std::uint64_t tag = 0; tag < 1000; ++tag) a.lend(1, tag, source);
  round_trip();
  round_trip();
  ASSERT_EQ(b.messages.size(), 4U);

  b.messages[2].lease.drop();
  run_until([&] { return b.messages.size() == 5; });
  round_trip();
  EXPECT_EQ(b.messages.size(), 5U);

  b.holds_leases = false;
  for (auto& message : b.messages) message.lease.drop();
  run_until([&] { return b.messages.size() == 1000; });
  for (std::uint64_t tag = 0; tag < 1000; ++tag) ASSERT_EQ(b.messages[tag].tag, tag);
}

TEST_P(Conformance, DelayedCreditsNeverLeaveASenderWaiting) {
  b.link->open_inbox(1, {.slots = 3, .slot_bytes = large, .delays_credits = true});
  const auto source = patterned(large, Sharing::read);
  for (std::uint64_t tag = 0; tag < 10; ++tag) a.lend(1, tag, source.subspan(0, 8));
  run_until([&] { return b.messages.size() == 10; });
  a.lend(1, 10, source);  // On shared memory, it is done only when its credit is back.
  run_until([&] { return a.all_done(); });
}

TEST_P(Conformance, ADelayedCreditLeavesWhenHeldLeasesFillTheWindow) {
  b.link->open_inbox(1, {.slots = 3, .slot_bytes = 8, .delays_credits = true});
  a.lend(1, 0, {});
  run_until([&] { return b.messages.size() == 1; });
  b.holds_leases = true;
  for (std::uint64_t tag = 1; tag < 4; ++tag) a.lend(1, tag, {});
  run_until([&] { return b.messages.size() == 4; });
}

TEST_P(Conformance, WhatIsSentAfterCorkingLeavesWithoutAFurtherCall) {
  b.link->open_inbox(1, {4, large});
  round_trip();
  while (loop.run_one_for(std::chrono::milliseconds(5)) > 0) continue;  // Until both sleep.
  a.link->cork();
  for (std::uint64_t tag = 0; tag < 3; ++tag) a.lend(1, tag, patterned(large, Sharing::read));
  run_until([&] { return b.messages.size() == 3 && a.all_done(); });
}

// TCP reads ahead after a short payload, so heads and payloads straddle the end of its buffer.
TEST_P(Conformance, ABacklogOfShortAndLongPayloadsArrivesWhole) {
  b.link->open_inbox(1, {max_slots, large});
  round_trip();
  const auto source = patterned(large, Sharing::read);
  std::vector<std::size_t> sizes;
  for (std::size_t size = 8000; size < 8300; ++size) sizes.insert(sizes.end(), {size % 7, size, size % 5 * 9000});
  for (const auto size : sizes) a.lend(1, size, source.subspan(size % 100, size));
  run_until([&] { return b.messages.size() == sizes.size() || b.failure; });
  ASSERT_EQ(b.failure, std::nullopt);
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    ASSERT_TRUE(b.messages[i].bytes == copy_of(source.subspan(sizes[i] % 100, sizes[i]))) << i;
  }
}

TEST_P(Conformance, AFullLaneHoldsBackNoOther) {
  b.holds_leases = true;
  b.link->open_inbox(0, {1, 8});
  b.link->open_inbox(1, {1, large});
  const auto source = patterned(large, Sharing::read);
  a.lend(1, 1, source);
  a.lend(1, 2, source);
  run_until([&] { return b.messages.size() == 1; });
  a.lend(0, 3, {});
  run_until([&] { return b.messages.size() == 2; });
  EXPECT_EQ(b.messages[1].tag, 3U);
}

TEST_P(Conformance, ALeaseKeepsItsBytesThoughTheSenderReusesItsMemoryWhenDone) {
  b.holds_leases = true;
  b.link->open_inbox(1, {2, large});
  const auto source = patterned(large, Sharing::read);
  const auto original = copy_of(source);
  a.lend(1, 0, source).then = [&] { std::fill_n(source.data, source.bytes, std::byte{0}); };
  a.lend(1, 1, patterned(large, Sharing::read, 9));
  run_until([&] { return b.messages.size() == 2; });
  round_trip();
  EXPECT_TRUE(std::ranges::equal(b.messages[0].lease.bytes(), original));
  b.messages[0].lease.drop();
  run_until([&] { return a.transfers[0].sent.has_value(); });
}

TEST_P(Conformance, BothSidesMayFloodAtOnce) {
  const auto source = patterned(2000, Sharing::read);
  const auto other_source = patterned(2000, Sharing::read);
  const auto in_a = a.link->expose(patterned(2000, Sharing::write));
  const auto in_b = b.link->expose(patterned(2000, Sharing::write));
  for (std::uint64_t tag = 0; tag < 1500; ++tag) {
    a.put(tag, source.subspan(0, tag), in_b);
    b.put(tag, other_source.subspan(0, tag), in_a);
  }
  run_until([&] { return a.messages.size() == 1500 && b.messages.size() == 1500 && a.all_done() && b.all_done(); });
  for (std::uint64_t tag = 0; tag < 1500; ++tag) ASSERT_TRUE(a.messages[tag].tag == tag && b.messages[tag].tag == tag);
}

TEST_P(Conformance, CloseDeliversWhatBothSidesHadSent) {
  a.link->open_inbox(1, {1, large});
  b.link->open_inbox(1, {1, large});
  for (End* end : {&a, &b}) {
    const auto source = patterned(large, Sharing::read);
    for (std::uint64_t tag = 0; tag < (end == &a ? 5U : 20U); ++tag) end->lend(1, tag, source);
  }
  begin_close(a);
  run_until([&] { return a.closed && b.failure; });
  EXPECT_EQ(b.messages.size(), 5U);
  EXPECT_EQ(a.messages.size(), 20U);
  EXPECT_EQ(a.failure, std::nullopt);
  EXPECT_EQ(b.failure, "it closed the connection");
  for (const auto& transfer : b.transfers) EXPECT_EQ(transfer.sent, true);
}

TEST_P(Conformance, BothSidesMayCloseAtOnce) {
  round_trip();
  begin_close(a);
  begin_close(b);
  run_until([&] { return a.closed && b.closed; });
  EXPECT_EQ(a.failure, std::nullopt);
  EXPECT_EQ(b.failure, std::nullopt);
}

TEST_P(Conformance, AKilledPeerEndsEveryTransfer) {
  b.holds_leases = true;
  b.link->open_inbox(1, {1, large});
  const auto source = patterned(large, Sharing::read);
  a.lend(1, 0, source);
  const Transfer& waiting = a.lend(1, 1, source);
  run_until([&] { return b.messages.size() == 1; });
  b.link->fail(Error("killed"));
  run_until([&] { return a.failure && b.failure; });
  EXPECT_EQ(b.failure, "killed");
  EXPECT_EQ(waiting.sent, false);
  EXPECT_TRUE(std::ranges::equal(b.messages[0].lease.bytes(), copy_of(source))) << "a lease outlives its link";

  const Transfer& late = a.lend(1, 2, source);
  run_until([&] { return late.sent.has_value(); });
  EXPECT_EQ(late.sent, false);
}

TEST_P(Conformance, CloseGivesUpOnAFrozenPeer) {
  a.lend(1, 0, patterned(large, Sharing::read));  // Its credit never comes.
  begin_close(a);
  run_until([&] { return a.closed; });
  EXPECT_THAT(a.failure, Optional(HasSubstr("did not answer our goodbye")));
  EXPECT_EQ(a.transfers[0].sent, false);
}

TEST_P(Conformance, ACancelledCloseStillDrains) {
  b.link->open_inbox(1, {1, large});
  const auto source = patterned(large, Sharing::read);
  for (std::uint64_t tag = 0; tag < 10; ++tag) a.lend(1, tag, source);
  boost::asio::cancellation_signal cancel;
  b.after_message = [&] { cancel.emit(boost::asio::cancellation_type::terminal); };
  boost::asio::co_spawn(loop, a.link->close(),
                        boost::asio::bind_cancellation_slot(cancel.slot(), [&](const std::exception_ptr&) {
                          EXPECT_TRUE(a.all_done());
                          a.closed = true;
                        }));
  run_until([&] { return a.closed; });
  EXPECT_EQ(b.messages.size(), 10U);
}

TEST_P(Conformance, AnErrorFromTheReceiverFailsOnlyTheLink) {
  b.link->open_inbox(1, {4, 8});
  b.after_message = [] { throw Error("nonsense"); };
  a.lend(1, 0, {});
  a.lend(1, 1, {});
  run_until([&] { return a.failure && b.failure; });
  EXPECT_EQ(b.failure, "nonsense");
  EXPECT_EQ(b.messages.size(), 1U);
}

TEST_P(Conformance, APutBeyondTheExposedArenaIsRefused) {
  const auto memory = patterned(4096, Sharing::write);
  const auto before = copy_of(memory);
  auto target = b.link->expose(memory);
  target.offset = 4000;
  a.put(0, patterned(2000, Sharing::none, 5), target);
  run_until([&] { return a.failure && b.failure; });
  EXPECT_TRUE(b.messages.empty());
  EXPECT_EQ(copy_of(memory), before);
}

TEST_P(Conformance, ALendLargerThanItsSlotIsRefused) {
  b.link->open_inbox(1, {1, 2000});
  a.lend(1, 0, patterned(2001, Sharing::read));
  run_until([&] { return a.failure.has_value(); });
  EXPECT_THAT(a.failure, Optional(HasSubstr("does not fit")));
}

// The same exchange again and again, ended one turn of the loop later each time.
TEST_P(Conformance, FailingOrClosingAtAnyMomentEndsCleanly) {
  for (int turns = 0; turns < 24; ++turns) {
    b.link->open_inbox(1, {2, large});
    const auto source = patterned(large, Sharing::read);
    const auto reply = patterned(large, Sharing::none);
    const auto target = a.link->expose(patterned(large, Sharing::write));
    b.after_message = [&] { b.put(0, reply, target); };
    for (std::uint64_t tag = 0; tag < 6; ++tag) a.lend(1, tag, source);
    loop.restart();
    for (int turn = 0; turn < turns / 3; ++turn) loop.poll_one();
    if (turns % 3 != 0) (turns % 3 == 1 ? a : b).link->fail(Error("now"));
    begin_close(a);
    run_until([&] { return a.closed && b.failure; });
    EXPECT_TRUE(a.all_done() && b.all_done());
    EXPECT_TRUE(turns % 3 != 0 || a.messages.size() == 6) << "a close lost replies, after " << turns / 3 << " turns";
    TearDown();
    ASSERT_NO_FATAL_FAILURE(connect());
  }
}

INSTANTIATE_TEST_SUITE_P(All, Conformance, testing::Values("tcp", "tls", "shm", "verbs", "strict_fake_verbs"),
                         [](const auto& named) { return named.param; });

}  // namespace
}  // namespace paceline::test

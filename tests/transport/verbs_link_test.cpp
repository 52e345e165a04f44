// What only a strict fake queue can force. The conformance suite runs against it too.

#include "tests/support/expect_error.hpp"
#include "tests/transport/link_rig.hpp"

namespace paceline::test {
namespace {

using testing::Optional;

class StrictVerbs : public LinkRig {
 protected:
  void open(FakeFabric::Settings settings, std::size_t slot_bytes) {
    connect_fake(settings);
    start();
    b.link->open_inbox(1, {2, slot_bytes});
    round_trip();
  }

  // Lends `source`, and checks that its Done never comes while the device may still read it.
  void lend_watched(LocalSpan source) {
    a.lend(1, 0, source).then = [this, source] { EXPECT_FALSE(fabric->may_touch({source.data, source.bytes})); };
  }
};

TEST_F(StrictVerbs, APayloadOfMorePiecesThanTheSendQueueHoldsGoesThrough) {
  const std::size_t bytes = std::size_t{1024} * verbs::send_depth * 3 + 1;
  open({.max_message_bytes = 1024}, bytes);
  const auto source = patterned(bytes, Sharing::read);
  lend_watched(source);
  run_until([&] { return a.all_done() && b.messages.size() == 1; });
  EXPECT_TRUE(b.messages[0].bytes == copy_of(source));
}

TEST_F(StrictVerbs, ACompletionBetweenTheLastPollAndArmingIsNotLost) {
  open({}, 64);
  const auto source = patterned(8192, Sharing::read);  // A small one asks for no completion.
  const auto target = b.link->expose(patterned(8192, Sharing::write));
  // The first put's completion uses up the armed event. The second is sent from its Done, and runs as `a` arms again.
  a.put(0, source, target).then = [&] {
    fabric->runs_only_before_arming = true;
    a.put(1, source, target);
  };
  run_until([&] { return b.messages.size() == 2 && a.all_done(); });
  EXPECT_GT(fabric->events_missed, 0U);
}

TEST_F(StrictVerbs, AChainThatIsAcceptedInPartEndsEveryTransfer) {
  for (std::size_t accepted = 0; accepted < 8; ++accepted) {
    open({.max_message_bytes = 1024}, 4096);
    fabric->posts_left = accepted;
    lend_watched(patterned(4096, Sharing::read));
    lend_watched(patterned(4096, Sharing::read));
    run_until([&] { return a.failure && b.failure; });
    EXPECT_THAT(a.failure, Optional(HasSubstr("refused a request")));
    EXPECT_EQ(a.transfers.back().sent, false);
    TearDown();
  }
}

TEST_F(StrictVerbs, AFailedCompletionIsReportedWithItsStatus) {
  for (std::size_t successes = 0; successes < 5; ++successes) {
    open({.max_message_bytes = 1024}, 4096);
    fabric->successes_left = successes;
    lend_watched(patterned(4096, Sharing::read));
    run_until([&] { return a.failure && b.failure; });
    EXPECT_THAT(a.failure, Optional(HasSubstr("on fake0:1 failed: transport retry counter exceeded")));
    EXPECT_TRUE(b.messages.empty()) << "a chunk that did not land whole was announced";
    TearDown();
  }
}

TEST_F(StrictVerbs, APortThatGoesDownFailsIdleLinksByName) {
  open({}, 64);
  while (loop.run_one_for(std::chrono::milliseconds(20)) > 0) continue;  // Until both sleep.
  fabric->raise_fault("went down");
  run_until([&] { return a.failure && b.failure; });
  EXPECT_EQ(a.failure, "RDMA port fake0:1 went down");
  EXPECT_EQ(b.failure, "RDMA port fake1:1 went down");
}

TEST_F(StrictVerbs, ArenasAreRegisteredOnceAndOnlyTheInboxIsOpenToThePeer) {
  open({}, 8192);
  const auto source = patterned(8192, Sharing::read);
  a.lend(1, 0, source);
  round_trip();
  const auto registered = fabric->registrations;
  for (std::size_t size = 1000; size < 1100; ++size) a.lend(1, 0, source.subspan(size, size));
  run_until([&] { return a.all_done(); });
  EXPECT_EQ(fabric->registrations, registered);
  EXPECT_EQ(fabric->remotely_writable_bytes(), 2 * 8192U);
}

TEST_F(StrictVerbs, AChunkTakesTwoRequestsAndASmallMessageOne) {
  open({}, 8192);
  const auto source = patterned(8192, Sharing::read);
  const auto before = fabric->requests_posted;
  a.lend(1, 0, source);
  EXPECT_EQ(fabric->requests_posted, before + 2);
  a.lend(1, 0, source.subspan(0, small_payload_bytes));
  EXPECT_EQ(fabric->requests_posted, before + 3);
}

TEST_F(StrictVerbs, FewSmallMessagesAskForACompletion) {
  open({}, 64);
  const auto before = fabric->requests_signalled;
  for (int trip = 0; trip < 160; ++trip) round_trip();
  EXPECT_EQ(fabric->requests_signalled - before, 2 * 160 / 16);
}

TEST_F(StrictVerbs, ASmallMessageThatMustOutliveACutIsDoneOnlyOnceTheCardHasSentIt) {
  open({}, 64);
  fabric->runs_nothing = true;
  const Transfer& usual = a.lend(1, 0, {});
  Transfer& last = a.transfers.emplace_back();
  last.must_outlive_cut = true;
  a.link->lend(Header::of(1, 1), {}, last);
  run_until([&] { return usual.sent.has_value(); });
  EXPECT_EQ(last.sent, std::nullopt);
  fabric->runs_nothing = false;
  round_trip();
  EXPECT_EQ(last.sent, true);
}

TEST_F(StrictVerbs, ACorkedBatchRingsOneDoorbellAndSoDoItsSmallAnswers) {
  open({}, 64);
  const auto source = patterned(8192, Sharing::read);
  const auto in_a = a.link->expose(patterned(64, Sharing::write));
  const auto in_b = b.link->expose(patterned(8192, Sharing::write));
  b.after_message = [&] { b.put(0, source.subspan(0, 64), in_a); };
  const auto before = fabric->doorbells;
  a.link->cork();
  for (int put = 0; put < 8; ++put) a.put(0, source, in_b);
  run_until([&] { return a.messages.size() == 8 && a.all_done(); });
  EXPECT_EQ(fabric->doorbells - before, 2U);
}

TEST_F(StrictVerbs, MemoryThatCannotBeRegisteredIsAnError) {
  open({}, 8192);
  fabric->registrable_bytes = 4096;
  EXPECT_THAT(error_of([&] { return a.link->expose(patterned(8192, Sharing::write)); }), HasSubstr("locked-memory"));
  lend_watched(patterned(8192, Sharing::read));
  run_until([&] { return a.failure.has_value(); });
  EXPECT_THAT(a.failure, Optional(HasSubstr("locked-memory")));
}

}  // namespace
}  // namespace paceline::test

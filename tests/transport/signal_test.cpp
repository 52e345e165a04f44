#include "transport/loop/signal.hpp"

#include <boost/asio/bind_cancellation_slot.hpp>
#include <boost/asio/cancellation_signal.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/post.hpp>
#include <gmock/gmock.h>

#include "transport/loop/poller.hpp"

namespace paceline::test {
namespace {

namespace asio = boost::asio;
using asio::awaitable;
using testing::ElementsAre;

void rethrow(const std::exception_ptr& failure) {
  if (failure) std::rethrow_exception(failure);
}

class Signals : public testing::Test {
 protected:
  awaitable<void> note_wakes(int name, int wakes) {
    for (; wakes > 0; --wakes) {
      co_await signal->wait();
      woken.push_back(name);
    }
  }

  void spawn(awaitable<void> work) {
    asio::co_spawn(loop, std::move(work), rethrow);
    loop.poll();
  }

  asio::io_context loop;
  std::unique_ptr<Signal> signal = std::make_unique<Signal>(loop);
  std::vector<int> woken;
};

TEST_F(Signals, ANotificationResumesEachWaiterOnceInOrderAndFromTheLoop) {
  signal->notify();
  spawn(note_wakes(1, 2));
  spawn(note_wakes(2, 1));
  signal->notify();
  signal->notify();
  EXPECT_THAT(woken, ElementsAre());
  loop.poll();
  EXPECT_THAT(woken, ElementsAre(1, 2));
  EXPECT_FALSE(loop.stopped()) << "a waiter keeps the loop running";
  signal.reset();
  loop.poll();
  EXPECT_THAT(woken, ElementsAre(1, 2, 1));
  EXPECT_TRUE(loop.stopped());
}

TEST_F(Signals, ACancelledWaiterResumesAloneAndItsNextWaitThrows) {
  asio::cancellation_signal cancel;
  std::exception_ptr failure;
  asio::co_spawn(loop, note_wakes(1, 2),
                 asio::bind_cancellation_slot(cancel.slot(), [&](const std::exception_ptr& how) { failure = how; }));
  spawn(note_wakes(2, 1));
  cancel.emit(asio::cancellation_type::terminal);
  loop.poll();
  EXPECT_THAT(woken, ElementsAre(1));
  EXPECT_THROW(rethrow(failure), boost::system::system_error);
}

TEST_F(Signals, AnExceptionFromTheLoopLosesNoNotification) {
  struct Thrower final : Pollable {
    explicit Thrower(asio::io_context& loop) : Pollable(loop) {}
    bool poll() override { return std::exchange(has_thrown, true) ? false : throw std::runtime_error("once"); }
    bool prepare_to_sleep() override { return true; }
    [[nodiscard]] bool worth_spinning() const override { return false; }
    bool has_thrown = false;
  };
  spawn(note_wakes(1, 1));
  std::make_shared<Thrower>(loop)->wake();
  signal->notify();
  EXPECT_THROW(loop.poll(), std::runtime_error);
  loop.poll();
  EXPECT_THAT(woken, ElementsAre(1));
}

TEST_F(Signals, WaitersThatWakeEachOtherLetOtherHandlersRun) {
  bool has_run = false;
  int turns = 0;
  const auto take_turns = [&]() -> awaitable<void> {
    for (; !has_run && turns < 1000; ++turns) {
      if (turns == 10) asio::post(loop, [&] { has_run = true; });
      signal->notify();
      co_await signal->wait();
    }
    signal->notify();
  };
  spawn(take_turns());
  spawn(take_turns());
  EXPECT_LT(turns, 20);
}

TEST(SignalsLoop, DestroysTheCoroutinesThatStillWait) {
  const auto wait = [](std::shared_ptr<Signal> held) -> awaitable<void> { co_await held->wait(); };
  std::weak_ptr<Signal> signal;
  {
    asio::io_context loop;
    const auto made = std::make_shared<Signal>(loop);
    signal = made;
    asio::co_spawn(loop, wait(made), rethrow);
    loop.poll();
  }
  EXPECT_TRUE(signal.expired());
}

}  // namespace
}  // namespace paceline::test

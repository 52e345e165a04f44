#include "transport/loop/signal.hpp"

#include <deque>
#include <optional>

#include <boost/asio/use_awaitable.hpp>
#include <boost/intrusive/list.hpp>

#include "transport/loop/poller.hpp"
#include "transport/loop/time_source.hpp"

namespace paceline {
namespace {

namespace asio = boost::asio;
namespace intrusive = boost::intrusive;

using Continuation = asio::async_result<asio::use_awaitable_t<>, void()>::handler_type;

// It is in one list: a signal's, that of the notified, or that of the spares.
struct Waiter : intrusive::list_base_hook<intrusive::link_mode<intrusive::auto_unlink>> {
  std::optional<Continuation> continuation;
};
using WaiterList = intrusive::list<Waiter, intrusive::constant_time_size<false>>;

// Resumes a loop's coroutines in the pass that polled their links. Through Asio's own queue, each would first wait for
// a system call.
class Resumer final : public Pollable {
 public:
  explicit Resumer(asio::io_context& loop) : Pollable(loop), loop_(loop) {}

  void add(WaiterList& list, Continuation continuation, bool is_cancellable) {
    Waiter& waiter = spares_.empty() ? waiters_.emplace_back() : spares_.front();
    waiter.unlink();
    list.push_back(waiter);
    if (auto slot = continuation.get_cancellation_slot(); is_cancellable && slot.is_connected()) {
      slot.assign([this, &waiter](asio::cancellation_type /*any*/) { cancel(waiter); });
    }
    waiter.continuation.emplace(std::move(continuation));
    loop_.get_executor().on_work_started();
  }

  void notify(WaiterList& list) {
    if (list.empty()) return;
    notified_.splice(notified_.end(), list);
    wake();
  }

  void destroy_coroutines() {
    for (Waiter& waiter : waiters_) {
      waiter.unlink();
      waiter.continuation.reset();
    }
  }

 private:
  void cancel(Waiter& waiter) {
    waiter.unlink();
    notified_.push_back(waiter);
    wake();
  }

  // Those that these notify go in a later pass, so two coroutines that wake each other cannot hold the loop.
  bool poll() override {
    resuming_.splice(resuming_.end(), notified_);
    while (!resuming_.empty()) {
      Waiter& waiter = resuming_.front();
      auto continuation = std::exchange(waiter.continuation, std::nullopt);
      waiter.unlink();
      spares_.push_front(waiter);
      loop_.get_executor().on_work_finished();  // The handler that we run in still counts.
      if (continuation) (*continuation)();
    }
    return false;
  }

  bool prepare_to_sleep() override { return notified_.empty(); }
  [[nodiscard]] bool worth_spinning() const override { return false; }

  asio::io_context& loop_;
  std::deque<Waiter> waiters_;
  WaiterList notified_;
  WaiterList resuming_;
  WaiterList spares_;
};

class ResumerService final : public asio::execution_context::service {
 public:
  static inline asio::execution_context::id id;

  explicit ResumerService(asio::io_context& loop) : service(loop), resumer(std::make_shared<Resumer>(loop)) {}

  std::shared_ptr<Resumer> resumer;

 private:
  void shutdown() override { resumer->destroy_coroutines(); }
};

}  // namespace

struct Signal::State {
  // Not a coroutine, since Asio recycles only two frames.
  asio::awaitable<void> wait(bool is_cancellable) {
    return asio::async_initiate<const asio::use_awaitable_t<>&, void()>(
        [this, is_cancellable](Continuation continuation) {
          resumer.add(waiters, std::move(continuation), is_cancellable);
        },
        asio::use_awaitable);
  }

  asio::io_context& loop;
  Resumer& resumer;
  WaiterList waiters;
};

Signal::Signal(asio::io_context& loop)
    : state_(new State{.loop = loop, .resumer = *asio::use_service<ResumerService>(loop).resumer}) {}

Signal::~Signal() { notify(); }

void Signal::notify() { state_->resumer.notify(state_->waiters); }

asio::awaitable<void> Signal::wait() { return state_->wait(true); }

asio::awaitable<void> Signal::wait_uncancellable(std::chrono::steady_clock::duration limit) {
  const auto alarm = real_time(state_->loop)->set_alarm(limit, [this] { notify(); });
  co_await state_->wait(false);
}

}  // namespace paceline

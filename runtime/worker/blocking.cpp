#include <unistd.h>

#include <future>
#include <optional>
#include <thread>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <paceline/blocking.hpp>
#include <paceline/run_on.hpp>

namespace paceline::blocking {
namespace {

namespace asio = boost::asio;
using asio::awaitable;

// co_spawn itself would need a result that can be made from nothing.
template <class Result>
awaitable<void> keep(awaitable<Result> work, std::optional<Result>& result) {
  result.emplace(co_await std::move(work));
}

// As in run_on(), the thread that threw keeps no share in the exception.
awaitable<void> catch_into(awaitable<void> work, std::exception_ptr& failure) {
  try {
    co_await std::move(work);
  } catch (...) {
    failure = std::current_exception();
  }
}

}  // namespace

// Every handle holds the loop, and drops it last. The thread ends when the worker's links are closed.
class Loop {
 public:
  Loop() : thread_([this] { context_.run(); }) {}
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;
  ~Loop() {
    guard_.reset();
    thread_.join();
  }

  void wait(awaitable<void> work) {
    std::exception_ptr failure;
    std::promise<void> ended;
    const auto end = ended.get_future();
    asio::co_spawn(context_, catch_into(std::move(work), failure),
                   [ended = std::move(ended)](const std::exception_ptr& /*none*/) mutable { ended.set_value(); });
    end.wait();
    if (failure) std::rethrow_exception(failure);
  }

  template <class Result>
  Result wait(awaitable<Result> work) {
    std::optional<Result> result;
    wait(keep(std::move(work), result));
    return std::move(result).value();  // NOLINT(*-optional-access): it is set unless the wait threw.
  }

  template <class Function>
  auto call(Function function) {
    return wait(detail::call(std::move(function)));
  }

  // In a forked child the thread is not there to be joined, and the context's descriptors are the parent's.
  static std::shared_ptr<Loop> make() {
    return {new Loop(), [parent = ::getpid()](const Loop* loop) {
              if (::getpid() == parent) delete loop;
            }};
  }

 private:
  asio::io_context context_{1};
  asio::executor_work_guard<asio::io_context::executor_type> guard_{context_.get_executor()};
  std::thread thread_;
};

StepResult Step::finish() { return loop_->wait(step_.finish()); }

Step Table::begin(std::uint64_t samples) {
  return {loop_, loop_->call([&] { return table_.begin(samples); })};
}
StepResult Table::push_pull(std::uint64_t samples) { return loop_->wait(table_.push_pull(samples)); }
StepResult Table::push(std::uint64_t samples) { return loop_->wait(table_.push(samples)); }
StepResult Table::pull() { return loop_->wait(table_.pull()); }

Worker::Worker(Options options)
    : loop_(Loop::make()), worker_(loop_->wait(paceline::Worker::join(std::move(options)))) {}

std::vector<std::uint32_t> Worker::members() const {
  return loop_->call([this] { return worker_.members(); });
}
std::uint32_t Worker::lost() const {
  return loop_->call([this] { return worker_.lost(); });
}
std::vector<Transport> Worker::transports() const {
  return loop_->call([this] { return worker_.transports(); });
}
bool Worker::asked_to_stop() const {
  return loop_->call([this] { return worker_.asked_to_stop(); });
}
void Worker::call_cut() {
  loop_->call([this] { worker_.call_cut(); });
}

Table Worker::dense(std::string name, std::vector<TensorSpec> tensors, Rule rule, Consistency consistency,
                    Schedule schedule, std::optional<Gpu> gpu) {
  return {loop_, loop_->wait(worker_.dense(std::move(name), std::move(tensors), rule, consistency, schedule, gpu))};
}

std::vector<std::string> Worker::cut(std::string state) { return loop_->wait(worker_.cut(std::move(state))); }
Snapshot Worker::snapshot(std::string state, Snapshot spare) {
  return loop_->wait(worker_.snapshot(std::move(state), std::move(spare)));
}
void Worker::load(Snapshot snapshot) { loop_->wait(worker_.load(std::move(snapshot))); }
void Worker::replan(const Table& table, Rule rule, Consistency consistency, Schedule schedule, std::string state) {
  loop_->wait(worker_.replan(table.table_, rule, consistency, schedule, std::move(state)));
}
void Worker::leave() { loop_->wait(worker_.leave()); }

}  // namespace paceline::blocking

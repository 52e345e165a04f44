#include "runtime/client/blocking_loop.hpp"

#include <unistd.h>

#include <future>

#include <boost/asio/co_spawn.hpp>

namespace paceline::blocking {
namespace {

namespace asio = boost::asio;
using asio::awaitable;
using namespace std::chrono_literals;

constexpr std::chrono::milliseconds look_interval{50};

// As in run_on(), the thread that threw keeps no share in the exception.
awaitable<void> catch_into(awaitable<void> work, std::exception_ptr& failure) {
  try {
    co_await std::move(work);
  } catch (...) {
    failure = std::current_exception();
  }
}

}  // namespace

// In a forked child the thread is not there to be joined, and the context's descriptors are the parent's.
std::shared_ptr<Loop> Loop::make(std::function<void()> meanwhile) {
  return {new Loop(std::move(meanwhile)), [parent = ::getpid()](const Loop* loop) {
            if (::getpid() == parent && loop->thread_.joinable()) delete loop;
          }};
}

Loop::Loop(std::function<void()> meanwhile) : meanwhile_(std::move(meanwhile)), thread_([this] { context_.run(); }) {}

Loop::~Loop() {
  guard_.reset();
  thread_.join();
}

void Loop::abandon() {
  context_.stop();
  if (thread_.joinable()) thread_.join();
}

void Loop::wait(awaitable<void> work, std::chrono::microseconds spin) {
  std::exception_ptr failure;
  std::promise<void> ended;
  const auto end = ended.get_future();
  asio::co_spawn(context_, catch_into(std::move(work), failure),
                 [ended = std::move(ended)](const std::exception_ptr& /*none*/) mutable { ended.set_value(); });
  const auto spin_end = std::chrono::steady_clock::now() + spin;
  while (std::chrono::steady_clock::now() < spin_end && end.wait_for(0s) == std::future_status::timeout) {
    std::this_thread::yield();
  }
  while (meanwhile_ && end.wait_for(look_interval) == std::future_status::timeout) meanwhile_();
  end.wait();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace paceline::blocking

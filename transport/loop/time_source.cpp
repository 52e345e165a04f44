#include "transport/loop/time_source.hpp"

#include <boost/asio/steady_timer.hpp>

namespace paceline {
namespace {

namespace asio = boost::asio;

class RealAlarm final : public Alarm {
 public:
  RealAlarm(asio::io_context& loop, Duration delay, std::function<void()> ring)
      : timer_(loop, delay), ring_(std::make_shared<std::function<void()>>(std::move(ring))) {
    // Cancelling is too late for a timer that has already expired, so the handler also looks whether we still exist.
    timer_.async_wait([weak = std::weak_ptr(ring_)](boost::system::error_code /*cancelled*/) {
      if (const auto still_set = weak.lock()) (*still_set)();
    });
  }

 private:
  asio::steady_timer timer_;
  std::shared_ptr<std::function<void()>> ring_;
};

class RealTime final : public TimeSource {
 public:
  explicit RealTime(asio::io_context& loop) : loop_(loop) {}

  [[nodiscard]] Instant now() const override { return std::chrono::steady_clock::now(); }
  [[nodiscard]] std::unique_ptr<Alarm> set_alarm(Duration delay, std::function<void()> ring) override {
    return std::make_unique<RealAlarm>(loop_, delay, std::move(ring));
  }

 private:
  asio::io_context& loop_;
};

}  // namespace

std::unique_ptr<TimeSource> real_time(asio::io_context& loop) { return std::make_unique<RealTime>(loop); }

}  // namespace paceline

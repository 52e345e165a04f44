#pragma once

#include <chrono>
#include <functional>
#include <memory>

#include <boost/asio/io_context.hpp>

namespace paceline {

using Duration = std::chrono::steady_clock::duration;
using Instant = std::chrono::steady_clock::time_point;

/// Destroying an alarm cancels it.
class Alarm {
 public:
  virtual ~Alarm() = default;
};

/// Where roles get their time, so that a test can run them in virtual time.
class TimeSource {
 public:
  virtual ~TimeSource() = default;

  [[nodiscard]] virtual Instant now() const = 0;
  /// Calls `ring` on the loop after `delay`. It may destroy its own alarm.
  [[nodiscard]] virtual std::unique_ptr<Alarm> set_alarm(Duration delay, std::function<void()> ring) = 0;
};

[[nodiscard]] std::unique_ptr<TimeSource> real_time(boost::asio::io_context& loop);

}  // namespace paceline

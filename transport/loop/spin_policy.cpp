#include "transport/loop/spin_policy.hpp"

#include <array>
#include <charconv>
#include <string_view>

#include "base/resources.hpp"

namespace paceline {
namespace {

// Longer than a peer takes over one chunk, so that a stream of chunks never sleeps.
constexpr std::chrono::microseconds spin_time{100};
// A sample costs about a microsecond.
constexpr std::chrono::microseconds sample_interval{500};
constexpr double sample_weight = 1.0 / 16;
constexpr double tolerated_shortage = 0.25;

}  // namespace

SpinPolicy::SpinPolicy() : load_(::open("/proc/loadavg", O_RDONLY | O_CLOEXEC)), cores_(usable_cores()) {}

bool SpinPolicy::allows(Instant now, Instant last_work) {
  if (!load_ || now - last_work > spin_time) return false;
  if (now - sampled_at_ > sample_interval) {
    sampled_at_ = now;
    shortage_ += ((cores_are_short() ? 1 : 0) - shortage_) * sample_weight;
  }
  return shortage_ < tolerated_shortage;
}

// The fourth field of /proc/loadavg is "runnable/all", counted at the moment of reading.
bool SpinPolicy::cores_are_short() const {
  std::array<char, 128> buffer{};
  const auto size = ::pread(load_.get(), buffer.data(), buffer.size(), 0);
  std::string_view text(buffer.data(), size > 0 ? static_cast<std::size_t>(size) : 0);
  text = text.substr(0, text.find('/'));
  text.remove_prefix(text.rfind(' ') + 1);
  long runnable = 0;
  return std::from_chars(text.data(), text.data() + text.size(), runnable).ec != std::errc() || runnable > cores_;
}

}  // namespace paceline

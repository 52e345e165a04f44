#include "runtime/server/captures.hpp"

#include <algorithm>

namespace paceline {
namespace {

using CaptureState = Captures::Capture::State;

constexpr std::size_t least_captures = 2;
constexpr std::size_t most_captured_bytes = std::size_t{256} << 20;

void end_capture(Captures::Capture& capture, CaptureState state) {
  if (capture.state != CaptureState::waiting) return;
  capture.state = state;
  if (state == CaptureState::lost) capture.copies.clear();
  std::exchange(capture.on_end, nullptr)(capture);
}

}  // namespace

void Captures::for_each(const auto& visit) {
  std::erase_if(captures_, [](const auto& capture) { return capture.expired(); });
  for (const auto& weak : captures_) {
    if (const auto capture = weak.lock(); capture && capture->state != CaptureState::lost) visit(*capture);
  }
}

VersionVector Captures::highest(std::span<const Rank> members) const {
  VersionVector clocks;
  for (const Rank worker : members) {
    Clock& clock = clocks[worker];
    for (std::size_t chunk = 0; chunk < source_.chunks; ++chunk)
      clock = std::max(clock, source_.scheduler(chunk).clock(worker));
  }
  return clocks;
}

// A worker that rests at a cut makes no further update before the highest clock.
Clock Captures::complete_before(const VersionVector& version) const {
  const Scheduler& scheduler = source_.scheduler(0);
  Clock clock;
  for (const auto& [worker, own] : version) clock = std::max(clock, own);
  for (const auto& [worker, own] : version) {
    if (scheduler.takes_part(worker) || scheduler.clock(worker) > own) clock = std::min(clock, own);
  }
  return clock;
}

bool Captures::has_room() const {
  std::size_t bytes = 0;
  for (std::size_t chunk = 0; chunk < source_.chunks; ++chunk) bytes += source_.weights(chunk).size_bytes();
  const auto held =
      static_cast<std::size_t>(std::ranges::count_if(captures_, [](const auto& each) { return !each.expired(); }));
  return held < least_captures || (held + 1) * bytes <= most_captured_bytes;
}

std::shared_ptr<Captures::Capture> Captures::begin(VersionVector version, std::function<void(const Capture&)> on_end) {
  auto capture = std::make_shared<Capture>(Capture{std::move(version), std::move(on_end)});
  for (const auto& [worker, clock] : capture->version) {
    for (std::size_t chunk = 0; chunk < source_.chunks; ++chunk)
      capture->lacking += source_.scheduler(chunk).clock(worker) < clock ? 1 : 0;
  }
  std::erase_if(captures_, [](const auto& each) { return each.expired(); });
  captures_.push_back(capture);
  if (capture->lacking == 0) end_capture(*capture, CaptureState::whole);
  return capture;
}

bool Captures::take(Capture& capture, std::size_t chunks, std::vector<float>& values) const {
  const bool is_ours = std::ranges::any_of(captures_, [&](const auto& each) { return each.lock().get() == &capture; });
  if (!is_ours || capture.state != CaptureState::whole || chunks > source_.chunks - capture.chunks_taken) return false;
  for (; chunks > 0; --chunks, ++capture.chunks_taken) {
    const auto copied = capture.copies.extract(capture.chunks_taken);
    const auto weights = copied ? std::span<const float>(copied.mapped()) : source_.weights(capture.chunks_taken);
    values.insert(values.end(), weights.begin(), weights.end());
  }
  return true;
}

// The pushes of a round all have one clock.
bool Captures::includes(const Capture& capture, std::size_t chunk, std::span<const Rank> pushes) const {
  if (capture.state != CaptureState::waiting || pushes.empty()) return false;
  return source_.scheduler(chunk).clock(pushes.front()) <= capture.version.at(pushes.front());
}

void Captures::copy(Capture& capture, std::size_t chunk) const {
  const auto weights = source_.weights(chunk);
  if (chunk >= capture.chunks_taken) capture.copies.try_emplace(chunk, weights.begin(), weights.end());
}

void Captures::preserve(std::size_t chunk, std::span<const Rank> pushes) {
  before_.clear();
  for_each([&](Capture& capture) {
    if (!includes(capture, chunk, pushes)) return copy(capture, chunk);
    const auto weights = source_.weights(chunk);
    if (capture.copies.contains(chunk) && before_.empty()) before_.assign(weights.begin(), weights.end());
  });
}

void Captures::follow(std::size_t chunk, std::span<const Rank> pushes) {
  const Scheduler& scheduler = source_.scheduler(chunk);
  for_each([&](Capture& capture) {
    if (!includes(capture, chunk, pushes)) return;
    if (const auto copied = capture.copies.find(chunk); copied != capture.copies.end()) {
      const auto after = source_.weights(chunk);
      for (std::size_t at = 0; at < after.size(); ++at) copied->second[at] += after[at] - before_[at];
    }
    for (const Rank worker : pushes) capture.lacking -= scheduler.clock(worker) == capture.version.at(worker) ? 1 : 0;
    if (capture.lacking == 0) end_capture(capture, CaptureState::whole);
  });
}

void Captures::give_up() {
  for_each([](Capture& capture) { end_capture(capture, CaptureState::lost); });
}

void Captures::interrupt() {
  give_up();
  for_each([this](Capture& capture) {
    for (auto chunk = capture.chunks_taken; chunk < source_.chunks; ++chunk) copy(capture, chunk);
  });
}

}  // namespace paceline

#include "runtime/wire/link_probe.hpp"

#include <algorithm>

#include "runtime/wire/chunk_message.hpp"
#include "runtime/wire/layout.hpp"

namespace paceline {
namespace {

// The first group gets TCP up to speed and uses up any burst that a shaper allows; the faster of the other two counts,
// so that one hiccup does not make a fast link look slow.
constexpr Window probe_window{.slots = 4, .slot_bytes = std::size_t{128} << 10};
constexpr std::size_t groups = 3;
constexpr std::size_t pings = LinkProbe::messages - groups * probe_window.slots;

// What the queue of a small switch holds.
constexpr double queue_seconds = 0.01;
// Below this, the cost of each message tells.
constexpr std::uint64_t least_fitted_bytes = std::uint64_t{8} << 10;

}  // namespace

awaitable<void> LinkProbe::send(Role& role, Peer& shard, std::size_t count, LocalSpan payload) {
  for (; count > 0; --count) shard.link().lend({.lane = probe_lane}, payload, transfers_.at(sent_++));
  co_await role.until(
      [this] { return answered_at_.size() == sent_; }, role.options().timeouts.wait,
      [&] { return fmt::format("{} did not answer a trial message; look at that process", shard.name()); });
}

void LinkProbe::on_answer(Role& role) {
  if (answered_at_.size() == sent_) throw out_of_turn();
  answered_at_.push_back(role.age());
  role.notify();
}

awaitable<LinkSpeed> LinkProbe::run(Role& role, Peer& shard) {
  shard.send(Probe{});
  auto round_trip = std::chrono::microseconds::max();
  for (std::size_t ping = 0; ping < pings; ++ping) {
    const auto start = role.age();
    co_await send(role, shard, 1, LocalSpan());
    round_trip = std::min(round_trip, role.age() - start);
  }
  payload_ = Arena::allocate(probe_window.slot_bytes, Sharing::read);
  co_await send(role, shard, groups * probe_window.slots, payload_->span());
  auto fastest = std::chrono::microseconds::max();
  for (auto last = pings + 2 * std::size_t{probe_window.slots} - 1; last < messages; last += probe_window.slots) {
    fastest = std::min(fastest, answered_at_[last] - answered_at_[last - probe_window.slots]);
  }
  constexpr auto group_bytes = static_cast<double>(probe_window.slots * probe_window.slot_bytes);
  co_return LinkSpeed{group_bytes / std::max(seconds(fastest), 1e-6), seconds(round_trip)};
}

ProbeTarget::ProbeTarget(Peer& worker) : worker_(worker) { worker.link().open_inbox(probe_lane, probe_window); }

void ProbeTarget::answer() {
  if (answered_ == answers_.size()) throw out_of_turn();
  worker_.link().put({.lane = probe_lane}, {}, {}, answers_[answered_++]);
}

void fit_to_link(TableSpec& spec, const LinkSpeed& speed, std::size_t flows) {
  // On a long link, the window must also cover the round trips.
  const double in_flight =
      speed.bytes_per_second * (queue_seconds + 4 * speed.round_trip_seconds) / static_cast<double>(flows);
  if (!(in_flight > 0 && in_flight < static_cast<double>(spec.chunk_bytes * widest_network_window))) return;
  const auto bytes = static_cast<std::uint64_t>(in_flight);
  spec.chunk_bytes = std::min(spec.chunk_bytes, std::max(bytes / narrowest_network_window, least_fitted_bytes));
  if (spec.window != 0) return;
  spec.window = std::max(narrowest_network_window, static_cast<std::uint32_t>(bytes / spec.chunk_bytes));
  // A chunk is not sent before all of it is cast, nor answered before all of it is widened.
  if (const Codec codec = spec.plan.consistency.compression.codec; codec == Codec::bf16 || codec == Codec::fp16) {
    spec.chunk_bytes = std::max(spec.chunk_bytes / 4, std::min(spec.chunk_bytes, least_fitted_bytes));
    spec.window = std::min(spec.window * 4, max_slots);
  }
}

}  // namespace paceline

#include "runtime/client/worker_rows.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include <boost/unordered/unordered_flat_set.hpp>

#include "runtime/client/worker_role.hpp"

namespace paceline {
namespace {

constexpr std::uint32_t any_lag = ~std::uint32_t{0};
// Of earlier prefetches for this clock, which an evaluation never ends.
constexpr std::size_t most_kept_bytes = std::size_t{64} << 20;

std::vector<std::size_t> all_places(std::size_t count) {
  std::vector<std::size_t> places(count);
  std::iota(places.begin(), places.end(), 0);
  return places;
}

bool is_answered(const RowRequests::Ticket& request) { return request->open_shards == 0; }

}  // namespace

WorkerRows::WorkerRows(WorkerRole& role, std::size_t index, TableSpec spec, std::uint64_t cache_bytes)
    : DeclaredTable(role, index, std::move(spec)),
      format_(spec_),
      cache_(format_.shape.width, cache_bytes),
      current_{{format_.shape.width, max_push_bytes}},
      next_{{format_.shape.width, max_push_bytes}},
      wanted_(key_floats),
      push_(format_.pushed_floats()),
      requests_(format_, lane_of_table(index), [this] {
        progressed_ = true;
        role_.progress().note_progress();
        return !role_.ending();
      }) {}

void WorkerRows::open() {
  requests_.set_shards(role_.shards().size());
  for (std::uint32_t owner = 0; owner < requests_.shards(); ++owner) on_shard_linked(owner);
}

void WorkerRows::close() {
  for (std::uint32_t owner = 0; owner < requests_.shards(); ++owner) requests_.unlink(owner);
  requests_.set_shards(0);
}

void WorkerRows::on_shard_lost(std::uint32_t owner, bool /*may_still_write*/) {
  if (owner < requests_.shards()) requests_.unlink(owner);
}

void WorkerRows::on_shard_linked(std::uint32_t owner) {
  if (owner >= requests_.shards() || requests_.is_linked(owner) || role_.shards()[owner] == nullptr) return;
  Peer& peer = *role_.shards()[owner];
  requests_.link(owner, peer);
  peer.send(Attach{static_cast<std::uint32_t>(index_)});
  requests_.pump(owner);
}

void WorkerRows::set_clock(Clock clock) {
  clock_ = clock;
  ++generation_;
  for (RowCache* rows : {&cache_, &current_.rows, &next_.rows}) rows->clear();
  began_ = role_.age();
  waited_ = {};
}

void WorkerRows::require_batch(std::size_t keys, std::size_t bytes) const {
  role_.require_usable();
  require_idle();
  if (bytes == keys * format_.row_bytes()) return;
  throw input_error("table '{}' has a width of {}, so {} keys need {} values, not {}", spec_.name, format_.shape.width,
                    keys, keys * format_.shape.width, bytes / sizeof(float));
}

awaitable<void> WorkerRows::read(std::span<const RowKey> keys, std::span<std::byte> rows,
                                 std::optional<std::uint32_t> staleness) {
  require_batch(keys.size(), rows.size());
  busy_ = true;
  role_.progress().note_progress();
  RowMessage request = message(Kind::read, clock_);
  request.most_lag = std::min(request.most_lag, staleness.value_or(any_lag));
  const auto row_bytes = format_.row_bytes();
  const auto serve = [&](std::size_t place, const void* row, std::uint64_t lag) {
    std::memcpy(&rows[place * row_bytes], row, row_bytes);
    result_.staleness = std::max(result_.staleness, lag);
  };
  auto misses = all_places(keys.size());
  result_.rows_prefetched += current_.rows.take(keys, misses, clock_, request.most_lag, serve);
  result_.rows_prefetched += next_.rows.take(keys, misses, clock_, request.most_lag, serve);
  result_.rows_cached += cache_.take(keys, misses, clock_, request.most_lag, serve);
  if (!misses.empty() && !std::ranges::all_of(current_.requests, is_answered)) {
    co_await wait([this] { return std::ranges::all_of(current_.requests, is_answered); });
    result_.rows_prefetched += current_.rows.take(keys, misses, clock_, request.most_lag, serve);
  }
  result_.rows_fetched += misses.size();
  if (!misses.empty()) {
    const auto on_answer = [&](const Peer& /*shard*/, const RowMessage& answer, auto places, const std::byte* fetched) {
      if (answer.clock > clock_) throw out_of_turn();
      for (std::size_t at = 0; at < places.size(); ++at)
        serve(places[at], fetched + at * row_bytes, clock_.value - answer.clock.value);
      cache_.put(keys, places, fetched, answer.clock);
    };
    const Ticket fetch = start({request, keys, nullptr, on_answer}, misses, false);
    co_await wait([&] { return is_answered(fetch); });
  }
  busy_ = false;
  if (format_.takes_gradients || push_.size() == 0) co_return;
  push_.find_each(
      keys.size(), [&](std::size_t place) { return keys[place]; },
      [&](std::size_t place, const float* own) {
        if (own != nullptr) format_.add(own + key_floats, &rows[place * row_bytes], format_.shape.width);
      });
}

// With a bound of 0, no row that is read now can serve the next clock.
void WorkerRows::prefetch(std::span<const RowKey> keys, ForClock clock) {
  require_batch(0, 0);
  keys = keys.first(std::min(keys.size(), most_rows()));
  std::vector<RowKey> needed;
  if (clock == ForClock::current) {
    if (current_.rows.bytes() > most_kept_bytes) current_.rows.clear();
    auto misses = all_places(keys.size());
    for (RowCache* rows : {&current_.rows, &cache_})
      rows->take(keys, misses, clock_, message(Kind::read, clock_).most_lag);
    boost::unordered_flat_set<RowKey> seen(misses.size());
    for (const auto place : misses) {
      if (seen.insert(keys[place]).second) needed.push_back(keys[place]);
    }
    return start_prefetch(std::move(needed), clock_, current_);
  }
  for (const RowKey key : keys) {
    if (wanted_.size() < most_rows() && wanted_.add(key).second) needed.push_back(key);
  }
  if (spec_.plan.consistency.staleness != 0U) start_prefetch(std::move(needed), clock_, next_);
}

void WorkerRows::start_prefetch(std::vector<RowKey> keys, Clock clock, Prefetched& into) {
  std::erase_if(into.requests, is_answered);
  if (keys.empty()) return;
  const auto owned = std::make_shared<std::vector<RowKey>>(std::move(keys));
  const auto on_answer = [this, owned, clock, &into, generation = generation_](
                             const Peer& /*shard*/, const RowMessage& answer, auto places, const std::byte* rows) {
    if (generation != generation_) return;
    if (answer.clock > clock) throw out_of_turn();
    into.rows.put(*owned, places, rows, answer.clock);
  };
  into.requests.push_back(
      start({message(Kind::read, clock), *owned, nullptr, on_answer}, all_places(owned->size()), false));
}

// The shard answers these as soon as it has applied the push, so they cost no round trip. A row that is still on its
// way may lack the push or hold it, and is asked for again.
void WorkerRows::prefetch_behind_push() {
  ++generation_;
  std::swap(current_.rows, next_.rows);
  next_.rows.clear();
  current_.requests.clear();
  next_.requests.clear();
  current_.rows.forget(push_);
  std::vector<RowKey> keys(wanted_.size());
  for (std::size_t place = 0; place < keys.size(); ++place) keys[place] = key_of(wanted_[place]);
  wanted_.clear();
  auto misses = all_places(keys.size());
  current_.rows.take(keys, misses, clock_ + 1, message(Kind::read, clock_).most_lag);
  for (std::size_t at = 0; at < misses.size(); ++at) keys[at] = keys[misses[at]];
  keys.resize(misses.size());
  start_prefetch(std::move(keys), clock_ + 1, current_);
}

awaitable<void> WorkerRows::finish_prefetches() {
  return wait([this] { return requests_.awaited_shard() == requests_.shards(); });
}

void WorkerRows::require_room(std::span<const RowKey> keys) const {
  const auto most = most_rows();
  const auto is_new = [this](RowKey key) { return push_.find(key) == nullptr; };
  if (push_.size() + keys.size() <= most || push_.size() + std::ranges::count_if(keys, is_new) <= most) return;
  throw input_error("a clock can change at most {} rows of table '{}'; call clock() more often", most, spec_.name);
}

void WorkerRows::inc(RowKey key, std::size_t element, const void* value) {
  require_batch(0, 0);
  if (element >= format_.shape.width) {
    throw input_error("table '{}' has a width of {}, so there is no element {}", spec_.name, format_.shape.width,
                      element);
  }
  require_room({&key, 1});
  const auto [record, is_new] = push_.add(key);
  if (is_new) std::fill_n(record + key_floats, format_.shape.width, 0);
  format_.add(value, record + key_floats + element, 1);
}

void WorkerRows::inc(std::span<const RowKey> keys, std::span<const std::byte> rows) {
  require_batch(keys.size(), rows.size());
  require_room(keys);
  for (std::size_t place = 0; place < keys.size(); ++place) {
    const std::byte* row = &rows[place * format_.row_bytes()];
    const auto [record, is_new] = push_.add(keys[place]);
    if (is_new) std::memcpy(record + key_floats, row, format_.row_bytes());
    if (!is_new) format_.add(row, record + key_floats, format_.shape.width);
  }
}

awaitable<ClockResult> WorkerRows::end_clock(std::uint64_t samples) {
  begin_push(samples, 1);
  co_return co_await finish_push();
}

void WorkerRows::begin_push(std::uint64_t samples, float rate) {
  require_batch(0, 0);
  if (!std::isfinite(rate) || rate < 0) throw input_error("the rate of table '{}' is scaled by {}", spec_.name, rate);
  if (samples > max_push_samples) throw input_error("a clock has {} samples, and the limit is 2^40", samples);
  if (samples == 0 && format_.takes_gradients && push_.size() > 0) {
    throw input_error("table '{}' has gradients to push, which cannot be a mean over 0 samples", spec_.name);
  }
  busy_ = true;
  RowMessage request = message(Kind::push, clock_);
  request.samples = samples;
  request.rate_bits = std::bit_cast<std::uint32_t>(rate);
  request.cut = role_.calls_cut() ? 1 : 0;
  result_.bytes_pushed = push_.size() * push_.record_bytes();
  rows_without_room_ = 0;
  const auto on_answer = [this](const Peer& shard, const RowMessage& answer, auto /*places*/,
                                const std::byte* /*rows*/) {
    samples_ = std::max(samples_, answer.samples);
    result_.cut_due |= answer.cut != 0;
    result_.rows_refused += answer.rows_refused;
    rows_without_room_ += answer.rows_without_room;
    if (answer.rows_without_room > 0) full_shard_ = shard.name();
  };
  pushing_ = start({request, {}, &push_, on_answer}, all_places(push_.size()), true);
  prefetch_behind_push();
}

awaitable<ClockResult> WorkerRows::finish_push() {
  const Ticket push = std::exchange(pushing_, nullptr);
  if (!push) throw input_error("table '{}' has no push under way", spec_.name);
  const auto samples = push->message.samples;
  const auto reads = waited_;
  co_await wait([&] { return is_answered(push); });
  busy_ = false;
  age_cache();
  push_.clear();
  const auto now = role_.age();
  role_.events().record(
      EventLog::Step{began_, index_, clock_, samples, now - began_ - waited_, waited_, result_.staleness, reads});
  role_.progress().note_step(index_, result_.staleness, result_.bytes_pushed);
  began_ = now;
  waited_ = {};
  clock_ = clock_ + 1;
  const ClockResult result = std::exchange(result_, {});
  if (rows_without_room_ > 0) throw no_room_error(spec_, full_shard_, rows_without_room_);
  co_return result;
}

// With no bound, a row would never be fetched again.
void WorkerRows::age_cache() {
  const bool is_over = spec_.plan.consistency.staleness.value_or(0) == 0;
  is_over || result_.rows_refused + rows_without_room_ > 0 ? cache_.clear() : cache_.follow(push_, format_);
}

awaitable<void> WorkerRows::catch_up() {
  require_idle();
  samples_ = 0;
  RowMessage request = message(Kind::read, clock_);
  request.most_lag = any_lag;
  const auto on_answer = [this](const Peer& /*shard*/, const RowMessage& answer, auto /*places*/,
                                const std::byte* /*rows*/) { samples_ = std::max(samples_, answer.samples); };
  const Ticket read = start({request, {}, nullptr, on_answer}, {}, true);
  co_await wait([&] { return is_answered(read); });
}

RowMessage WorkerRows::message(Kind kind, Clock clock) const {
  return {.kind = kind,
          .epoch = role_.view().epoch,
          .clock = clock,
          .most_lag = spec_.plan.consistency.staleness.value_or(any_lag)};
}

WorkerRows::Ticket WorkerRows::start(RowRequests::Request request, std::span<const std::size_t> places, bool to_all) {
  Ticket ticket = requests_.start(std::move(request), places, to_all);
  result_.messages += role_.is_at_cut() ? 0 : ticket->open_shards;
  return ticket;
}

awaitable<void> WorkerRows::wait(std::function<bool()> is_done) {
  const auto start = role_.age();
  const auto complaint = [this] { return role_.overdue(role_.name_of_owner(requests_.awaited_shard())); };
  is_waiting_ = true;
  while (!is_done()) {
    progressed_ = false;
    co_await role_.until([this] { return progressed_; }, role_.backstop(), complaint);
  }
  is_waiting_ = false;
  waited_ += role_.age() - start;
}

void WorkerRows::on_message(Peer& peer, const Header& header, Lease lease) {
  const auto shard = static_cast<std::size_t>(std::ranges::find(role_.shards(), &peer) - role_.shards().begin());
  const bool is_last = requests_.on_answer(shard, peer, header.as<RowMessage>(), lease.bytes());
  progressed_ = true;
  role_.progress().note_progress();
  if (is_last) role_.notify();
}

}  // namespace paceline

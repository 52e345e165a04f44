#include "runtime/client/worker_rows.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "runtime/client/worker_role.hpp"

namespace paceline {
namespace {

constexpr std::uint32_t any_lag = ~std::uint32_t{0};

}  // namespace

WorkerRows::WorkerRows(WorkerRole& role, std::size_t index, TableSpec spec, std::uint64_t cache_bytes)
    : DeclaredTable(role, index, std::move(spec)),
      format_(spec_),
      cache_(format_.shape.width, cache_bytes),
      push_(format_.pushed_floats()) {}

void WorkerRows::open() {
  legs_.resize(role_.shards().size());
  for (std::uint32_t owner = 0; owner < legs_.size(); ++owner) on_shard_linked(owner);
}

void WorkerRows::close() {
  for (std::uint32_t owner = 0; owner < legs_.size(); ++owner) on_shard_lost(owner, false);
  legs_.clear();
}

// A read goes on where its answers ended, and a push is sent again whole.
void WorkerRows::on_shard_lost(std::uint32_t owner, bool /*may_still_write*/) {
  if (owner >= legs_.size() || !legs_[owner].channel) return;
  Leg& leg = legs_[owner];
  std::erase_if(closed_, [](const auto& channel) { return channel->is_idle(); });
  closed_.emplace_back(std::move(leg.channel))->close();
  leg.sent = leg.answered;
  leg.is_sending = leg.is_resent = leg.is_open;
}

void WorkerRows::on_shard_linked(std::uint32_t owner) {
  if (owner >= legs_.size() || legs_[owner].channel || role_.shards()[owner] == nullptr) return;
  Peer& peer = *role_.shards()[owner];
  const auto source = [this, owner](float* buffer) { return write_piece(legs_[owner], buffer); };
  legs_[owner].channel = std::make_unique<RowChannel>(peer, lane_of_table(index_), format_.window, source);
  peer.send(Attach{static_cast<std::uint32_t>(index_)});
  legs_[owner].channel->pump();
}

void WorkerRows::set_clock(Clock clock) {
  clock_ = clock;
  cache_.clear();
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
  begin(Kind::read);
  for (const auto bound : {spec_.plan.consistency.staleness, staleness}) {
    if (bound) request_.most_lag = std::min(request_.most_lag, *bound);
  }
  keys_ = keys;
  rows_ = rows;
  const auto row_bytes = format_.row_bytes();
  std::size_t misses = 0;
  cache_.read(keys, clock_, request_.most_lag, [&](std::size_t place, const float* row, std::uint64_t lag) {
    if (row == nullptr) assign(keys[place], place);
    if (row != nullptr) std::memcpy(&rows[place * row_bytes], row, row_bytes);
    misses += row == nullptr ? 1 : 0;
    result_.staleness = std::max(result_.staleness, lag);
  });
  result_.rows_cached += keys.size() - misses;
  result_.rows_fetched += misses;
  if (misses > 0) co_await exchange(false);
  busy_ = false;
  if (format_.takes_gradients || push_.size() == 0) co_return;
  push_.find_each(
      keys.size(), [&](std::size_t place) { return keys[place]; },
      [&](std::size_t place, const float* own) {
        if (own != nullptr) format_.add(own + key_floats, &rows[place * row_bytes], format_.shape.width);
      });
}

void WorkerRows::require_room(std::span<const RowKey> keys) const {
  const auto most = std::min(max_push_rows, max_push_bytes / push_.record_bytes());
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

awaitable<ClockResult> WorkerRows::end_clock(std::uint64_t samples, float rate) {
  require_batch(0, 0);
  if (!std::isfinite(rate) || rate < 0) throw input_error("the rate of table '{}' is scaled by {}", spec_.name, rate);
  if (samples > max_push_samples) throw input_error("a clock has {} samples, and the limit is 2^40", samples);
  if (samples == 0 && format_.takes_gradients && push_.size() > 0) {
    throw input_error("table '{}' has gradients to push, which cannot be a mean over 0 samples", spec_.name);
  }
  begin(Kind::push);
  request_.samples = samples;
  request_.rate_bits = std::bit_cast<std::uint32_t>(rate);
  request_.cut = role_.calls_cut() ? 1 : 0;
  for (std::size_t place = 0; place < push_.size(); ++place) assign(key_of(push_[place]), place);
  const auto reads = waited_;
  result_.bytes_pushed = push_.size() * push_.record_bytes();
  co_await exchange(true);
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

std::uint64_t WorkerRows::rows_stored() const {
  std::uint64_t total = 0;
  for (const Leg& leg : legs_) total += leg.rows_stored;
  return total;
}

// With no bound, a row would never be fetched again.
void WorkerRows::age_cache() {
  const bool is_over = spec_.plan.consistency.staleness.value_or(0) == 0;
  is_over || result_.rows_refused + rows_without_room_ > 0 ? cache_.clear() : cache_.follow(push_, format_);
}

awaitable<void> WorkerRows::catch_up() {
  begin(Kind::read);
  samples_ = 0;
  co_await exchange(true);
}

void WorkerRows::begin(Kind kind) {
  require_idle();
  busy_ = true;
  request_ = {.kind = kind, .epoch = role_.view().epoch, .clock = clock_, .most_lag = any_lag};
  rows_without_room_ = 0;
  for (Leg& leg : legs_) leg.places.clear();
  role_.progress().note_progress();
}

awaitable<void> WorkerRows::exchange(bool to_all) {
  const auto start = role_.age();
  for (Leg& leg : legs_) {
    leg.sent = leg.answered = 0;
    leg.is_resent = false;
    leg.is_sending = leg.is_open = to_all || !leg.places.empty();
    if (!leg.is_open) continue;
    ++open_legs_;
    result_.messages += role_.is_at_cut() ? 0 : 1;
    if (leg.channel) leg.channel->pump();
  }
  const auto complaint = [this] {
    return role_.overdue(role_.name_of_owner(std::ranges::find_if(legs_, &Leg::is_open) - legs_.begin()));
  };
  while (open_legs_ > 0) {
    progressed_ = false;
    co_await role_.until([this] { return progressed_; }, role_.backstop(), complaint);
  }
  busy_ = false;
  waited_ += role_.age() - start;
}

// Once the role is ending, what the operation borrowed may be gone.
std::optional<RowChannel::Piece> WorkerRows::write_piece(Leg& leg, float* buffer) {
  if (!leg.is_sending || role_.ending()) return std::nullopt;
  const auto end = std::min(leg.places.size(), leg.sent + rows_per_piece());
  float* record = buffer;
  for (; leg.sent < end; ++leg.sent) {
    const auto place = leg.places[leg.sent];
    if (request_.kind == Kind::push) {
      record = std::copy_n(push_[place], format_.pushed_floats(), record);
      continue;
    }
    std::memcpy(record, &keys_[place], sizeof(RowKey));
    record += key_floats;
  }
  leg.is_sending = end < leg.places.size();
  request_.is_last = leg.is_sending ? 0 : 1;
  request_.is_resent = leg.is_resent ? 1 : 0;
  progressed_ = true;
  role_.progress().note_progress();
  return RowChannel::Piece{request_, static_cast<std::size_t>(record - buffer) * sizeof(float)};
}

void WorkerRows::on_message(Peer& peer, const Header& header, Lease lease) {
  const auto answer = header.as<RowMessage>();
  const auto shard = static_cast<std::size_t>(std::ranges::find(role_.shards(), &peer) - role_.shards().begin());
  if (shard >= legs_.size() || !legs_[shard].is_open || answer.kind != request_.kind ||
      answer.epoch != request_.epoch || (answer.kind != Kind::read && legs_[shard].is_sending)) {
    throw out_of_turn();
  }
  Leg& leg = legs_[shard];
  const auto bytes = lease.bytes();
  if (answer.kind == Kind::read) take_rows(leg, answer.clock, bytes);
  if (answer.kind != Kind::read || leg.places.empty()) samples_ = std::max(samples_, answer.samples);
  if (answer.kind == Kind::push) result_.cut_due |= answer.cut != 0;
  leg.rows_stored = answer.rows_stored;
  result_.rows_refused += answer.rows_refused;
  rows_without_room_ += answer.rows_without_room;
  if (answer.rows_without_room > 0) full_shard_ = peer.name();
  progressed_ = true;
  role_.progress().note_progress();
  leg.is_open = answer.kind == Kind::read && leg.answered < leg.places.size();
  if (!leg.is_open && --open_legs_ == 0) role_.notify();
}

void WorkerRows::take_rows(Leg& leg, Clock stamp, std::span<const std::byte> rows) {
  const auto row_bytes = format_.row_bytes();
  const auto count = std::min(leg.sent - leg.answered, rows_per_piece());
  if (rows.size() != count * row_bytes || stamp > clock_) throw out_of_turn();
  const auto places = std::span(leg.places).subspan(std::exchange(leg.answered, leg.answered + count), count);
  for (std::size_t at = 0; at < count; ++at)
    std::memcpy(&rows_[places[at] * row_bytes], &rows[at * row_bytes], row_bytes);
  cache_.put(keys_, places, rows.data(), stamp);
  result_.staleness = std::max(result_.staleness, clock_.value - stamp.value);
}

}  // namespace paceline

#include "runtime/partition/row_store.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <random>

namespace paceline {
namespace {

constexpr std::size_t stamp_floats = sizeof(std::uint64_t) / sizeof(float);
// Within expire_after clocks. So an expired row keeps its memory for at most a sixteenth of that.
constexpr std::size_t sweeps_per_life = 16;
constexpr std::size_t least_rows_swept = 1024;

// It starts late enough for a row of any age.
RowTime new_history() {
  std::random_device device;
  return {std::uint64_t{device()} << 32 | device(), max_age};
}

}  // namespace

RowStore::RowStore(const TableSpec& spec, std::uint64_t max_bytes, RowBudget& budget)
    : name_(spec.name),
      plan_(spec.plan),
      format_(spec),
      max_bytes_(max_bytes),
      budget_(budget),
      records_(format_.stored_floats()),
      counter_(format_.shape.admit_after > 1 ? format_.shape.counter_bytes : 0),
      time_(new_history()),
      mean_(format_.pushed_floats() + 1),
      draft_(format_.stored_floats()) {}

void RowStore::read(std::span<const std::byte> keys, float* rows) const {
  const auto key_at = [&](std::size_t at) { return key_of(&keys[at * sizeof(RowKey)]); };
  records_.place_each(keys.size() / sizeof(RowKey), key_at, [&](std::size_t at, std::size_t place) {
    float* row = rows + at * format_.shape.width;
    if (!is_live(place)) return format_.write_initial_row(key_at(at), row);
    std::memcpy(row, records_[place] + key_floats, format_.row_bytes());
  });
}

void RowStore::apply(std::span<RowPush* const> pushes, std::uint64_t position, std::size_t workers, bool leads) {
  std::uint64_t samples = 0;
  for (const RowPush* push : pushes) samples += push->samples;
  const auto first = std::ranges::find_if(pushes, [](const RowPush* push) { return push->samples > 0; });
  const double factor = rate_factor(plan_.schedule, position, samples) * (first != pushes.end() ? (*first)->rate : 1);
  factors_ = {.rate = factor * push_scale(plan_, workers, 1, std::nullopt),
              .decay = factor * round_share(plan_, workers, 1),
              .decouples = std::holds_alternative<AdamW>(plan_.rule)};
  step_.reset();
  const Stamp stamp = time_.now + (leads ? 1 : 0);
  if (format_.takes_gradients && pushes.size() > 1) {
    apply_mean(pushes, samples, stamp);
  } else {
    for (RowPush* push : pushes) apply_singly(*push, stamp);
  }
  time_.now = stamp;
  if (leads) sweep();
}

void RowStore::note(Fate fate, RowPush& push) {
  push.rows_refused += fate == Fate::refused ? 1 : 0;
  push.rows_without_room += fate == Fate::no_room ? 1 : 0;
}

void RowStore::apply_singly(RowPush& push, Stamp stamp) {
  const auto floats = format_.pushed_floats();
  records_.place_each(
      push.records.size() / floats, [&](std::size_t at) { return key_of(&push.records[at * floats]); },
      [&](std::size_t at, std::size_t place) { note(update(&push.records[at * floats], place, 1, stamp), push); });
}

// Each gradient is tested before it is mixed in, so a NaN costs only its sender's part.
void RowStore::apply_mean(std::span<RowPush* const> pushes, std::uint64_t samples, Stamp stamp) {
  const auto floats = format_.pushed_floats();
  mean_.clear();
  for (RowPush* push : pushes) {
    const auto share = static_cast<float>(static_cast<double>(push->samples) / static_cast<double>(samples));
    for (std::size_t start = 0; start < push->records.size(); start += floats) {
      const float* gradient = &push->records[start];
      if (!format_.is_sound(gradient + key_floats)) {
        note(Fate::refused, *push);
        continue;
      }
      const auto [sum, is_new] = mean_.add(key_of(gradient));
      if (is_new) std::fill(sum + key_floats, sum + floats + 1, 0);
      for (auto at = key_floats; at < floats; ++at) sum[at] += share * gradient[at];
      ++sum[floats];
    }
  }
  boost::unordered_flat_map<RowKey, Fate> failures;
  const auto key_at = [&](std::size_t at) { return key_of(mean_[at]); };
  records_.place_each(mean_.size(), key_at, [&](std::size_t at, std::size_t place) {
    const Fate fate = update(mean_[at], place, static_cast<std::uint32_t>(mean_[at][floats]), stamp);
    if (fate >= Fate::refused) failures.emplace(key_at(at), fate);
  });
  for (RowPush* push : pushes) {
    for (std::size_t start = 0; !failures.empty() && start < push->records.size(); start += floats) {
      const auto failure = failures.find(key_of(&push->records[start]));
      if (failure != failures.end() && format_.is_sound(&push->records[start + key_floats]))
        note(failure->second, *push);
    }
  }
}

RowStore::Fate RowStore::update(const float* increment, std::size_t place, std::uint32_t pushes, Stamp stamp) {
  const RowKey key = key_of(increment);
  const bool is_new = !is_live(place);
  if (is_new) format_.write_initial_state(key, draft_.data());
  if (!is_new) std::memcpy(draft_.data(), records_[place], records_.record_bytes());
  float* row = &draft_[key_floats];
  if (!format_.takes_gradients) format_.add(increment + key_floats, row, format_.shape.width);
  const bool is_sound = format_.takes_gradients ? step_draft(increment + key_floats) : format_.is_sound(row);
  if (!is_sound) return Fate::refused;
  const Fate fate = is_new && counter_.pages() > 0 ? admit(key, place, pushes, stamp) : keep_draft(key, place, stamp);
  if (fate == Fate::applied && changes != nullptr) {
    std::memcpy(draft_.data(), &key, sizeof key);
    append_record(draft_.data(), stamp, *changes);
  }
  return fate;
}

// Keeps the draft if these pushes are enough. A key that finds no room keeps its count.
RowStore::Fate RowStore::admit(RowKey key, std::size_t place, std::uint32_t pushes, Stamp stamp) {
  const auto count_place = counter_.place_for(key);
  const PushCounter::Entry before = counter_[count_place];
  const bool is_own = before.pushes > 0 && before.key == key;
  if (is_own && !has_expired(before.stamp, time_.now)) pushes += before.pushes;
  if (pushes < format_.shape.admit_after) {
    set_count(count_place, {key, stamp, pushes});
    return Fate::counted;
  }
  const Fate fate = keep_draft(key, place, stamp);
  if (fate == Fate::applied && is_own) set_count(count_place, {});
  return fate;
}

void RowStore::set_count(std::size_t place, PushCounter::Entry entry) {
  preserve(place / PushCounter::page_entries);
  counter_.set(place, entry);
  if (changes != nullptr) counter_.append(place, changes->counts);
}

bool RowStore::has_expired(Stamp stamp, std::uint64_t now) const {
  return format_.shape.expire_after > 0 && stamp + format_.shape.expire_after <= now;
}

bool RowStore::is_live(std::size_t place) const {
  return place != Records::nowhere && (format_.shape.expire_after == 0 || !has_expired(stamps_[place], time_.now));
}

void RowStore::sweep() {
  if (format_.shape.expire_after == 0) return;
  const auto share = records_.size() * sweeps_per_life / format_.shape.expire_after + least_rows_swept;
  for (auto left = std::min<std::size_t>(records_.size(), share); left > 0 && records_.size() > 0; --left) {
    if (swept_ == 0 || swept_ > records_.size()) swept_ = records_.size();
    if (is_live(--swept_)) continue;
    preserve(counter_.pages() + swept_);
    preserve(units() - 1);
    records_.remove(swept_);
    stamps_[swept_] = stamps_.back();
    stamps_.pop_back();
    budget_.used_bytes -= row_bytes();
  }
}

void RowStore::append_record(const float* record, Stamp stamp, RowChanges& to) const {
  const auto halves = std::bit_cast<std::array<float, stamp_floats>>(stamp);
  to.records.insert(to.records.end(), record, record + draft_.size());
  to.records.insert(to.records.end(), halves.begin(), halves.end());
}

void RowStore::append_unit(std::size_t unit, RowChanges& to) const {
  if (unit < counter_.pages())
    return counter_.for_each_in(unit, [&](std::size_t at) { counter_.append(at, to.counts); });
  const auto place = unit - counter_.pages();
  if (is_live(place)) append_record(records_[place], stamps_[place], to);
}

void RowStore::put(const RowChanges& given, RowTime time) {
  const auto floats = draft_.size() + stamp_floats;
  if (given.records.size() % floats != 0) throw running_error("it sent a malformed batch of rows");
  records_.place_each(
      given.records.size() / floats, [&](std::size_t at) { return key_of(&given.records[at * floats]); },
      [&](std::size_t at, std::size_t place) {
        Stamp stamp = 0;
        std::memcpy(draft_.data(), &given.records[at * floats], records_.record_bytes());
        std::memcpy(&stamp, &given.records[at * floats + draft_.size()], sizeof stamp);
        (void)keep_draft(key_of(draft_.data()), place, stamp);
      });
  counter_.put(given.counts);
  if (std::exchange(time_, time).now != time.now) sweep();
}

bool RowStore::step_draft(const float* gradient) {
  if (format_.counts_steps) {
    const auto steps = std::min(std::bit_cast<std::uint32_t>(draft_.back()), ~std::uint32_t{0} - 1) + 1;
    draft_.back() = std::bit_cast<float>(steps);
    if (std::exchange(factors_.step, steps) != steps) step_.reset();
  }
  if (!step_) {
    step_ = std::visit(
        [&](const auto& rule) -> kernels::UpdateStep {
          if constexpr (requires { rule.lr; }) return kernels::step_of(rule, factors_);
          return kernels::AddStep{};
        },
        plan_.rule);
  }
  const kernels::Term term{gradient};
  kernels::Operands operands{{&term, 1}, &draft_[key_floats], &draft_[key_floats], {}, format_.shape.width};
  for (std::size_t slot = 0; slot < format_.slots.size(); ++slot)
    operands.state[slot] = &draft_[format_.slot_offset(slot)];
  return std::isfinite(kernels::update(*step_, operands));
}

bool RowStore::has_room() const {
  if (records_.size() >= std::numeric_limits<std::uint32_t>::max()) return false;
  if (is_unlimited) return true;
  if (max_bytes_ > 0) return (records_.size() + 1) * row_bytes() <= max_bytes_;
  return budget_.used_bytes + row_bytes() <= budget_.limit_bytes;
}

void RowStore::reset() {
  preserve_all();
  budget_.used_bytes -= bytes();
  records_.clear();
  stamps_.clear();
  counter_.clear();
  time_ = new_history();
}

// `place` may have been looked up before an earlier record of the batch added the key.
RowStore::Fate RowStore::keep_draft(RowKey key, std::size_t place, Stamp stamp) {
  if (place == Records::nowhere) {
    if (!has_room()) return Fate::no_room;
    const bool is_new = records_.add(key).second;
    place = is_new ? records_.size() - 1 : records_.place_of(key);
    if (is_new) stamps_.push_back(stamp);
    budget_.used_bytes += is_new ? row_bytes() : 0;
  } else {
    preserve(counter_.pages() + place);
  }
  std::memcpy(records_[place] + key_floats, &draft_[key_floats], records_.record_bytes() - sizeof(RowKey));
  stamps_[place] = stamp;
  return Fate::applied;
}

// A row that was stamped after the selection's time has been copied already, and so has one that is gone.
std::size_t RowStore::first_selected(std::size_t unit, std::size_t end, const Selection& selection) const {
  if (unit < counter_.pages()) return unit;
  const auto at = [this](std::size_t each) {
    return stamps_.begin() + static_cast<std::ptrdiff_t>(std::min(each, units()) - counter_.pages());
  };
  const auto found =
      std::find_if(at(unit), at(end), [&](Stamp stamp) { return selection.now - stamp < selection.max_age; });
  return found == at(end) ? end : unit + static_cast<std::size_t>(found - at(unit));
}

void RowStore::copy(std::size_t unit, const Selection& selection, std::deque<Block>& to) const {
  const auto open_block = [&]() -> SparseState& {
    const auto* last = to.empty() ? nullptr : &std::get<RowBlock>(to.back()).rows;
    if (last == nullptr ||
        last->keys.size() * records_.record_bytes() + last->counts.keys.size() * sizeof(PushCounter::Entry) >=
            block_bytes) {
      to.emplace_back(RowBlock{name_, {.width = format_.shape.width}});
    }
    return std::get<RowBlock>(to.back()).rows;
  };
  if (unit < counter_.pages()) {
    return counter_.for_each_in(unit, [&](std::size_t place) {
      const PushCounter::Entry& entry = counter_[place];
      if (has_expired(entry.stamp, selection.now)) return;
      PushCounts& counts = open_block().counts;
      counts.keys.push_back(entry.key);
      counts.pushes.push_back(entry.pushes);
      counts.ages.push_back(selection.now - entry.stamp);
    });
  }
  const auto place = unit - counter_.pages();
  const auto age = selection.now - stamps_[place];
  if (age >= selection.max_age || has_expired(stamps_[place], selection.now)) return;
  SparseState& rows = open_block();
  format_.append(records_[place], rows);
  if (format_.shape.expire_after > 0) rows.ages.push_back(age);
}

std::uint64_t RowStore::install(const Block& block) {
  const auto* given = std::get_if<RowBlock>(&block);
  if (given == nullptr) throw running_error("table '{}' has no tensors", name_);
  const SparseState& rows = given->rows;
  format_.require_fit(rows, "a block");
  const auto stamp_at = [this](std::uint64_t age) { return time_.now - std::min(age, max_age); };
  std::uint64_t without_room = 0;
  for (std::size_t at = 0; at < rows.keys.size(); ++at) {
    const Stamp stamp = stamp_at(rows.ages.empty() ? 0 : rows.ages[at]);
    if (has_expired(stamp, time_.now)) continue;
    format_.write_record(rows, at, draft_.data());
    without_room += keep_draft(rows.keys[at], records_.place_of(rows.keys[at]), stamp) == Fate::no_room ? 1 : 0;
  }
  const auto& [keys, pushes, ages] = rows.counts;
  for (std::size_t at = 0; counter_.pages() > 0 && at < keys.size(); ++at)
    set_count(counter_.place_for(keys[at]), {keys[at], stamp_at(ages[at]), std::min(pushes[at], max_admit_after)});
  return without_room;
}

}  // namespace paceline

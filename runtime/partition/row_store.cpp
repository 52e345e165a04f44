#include "runtime/partition/row_store.hpp"

#include <algorithm>
#include <bit>
#include <limits>

namespace paceline {

RowStore::RowStore(const TableSpec& spec, std::uint64_t max_bytes, RowBudget& budget)
    : name_(spec.name),
      plan_(spec.plan),
      format_(spec),
      max_bytes_(max_bytes),
      budget_(budget),
      records_(format_.stored_floats()),
      mean_(format_.pushed_floats()),
      draft_(format_.stored_floats()) {}

void RowStore::read(std::span<const std::byte> keys, float* rows) const {
  const auto key_at = [&](std::size_t at) { return key_of(&keys[at * sizeof(RowKey)]); };
  records_.find_each(keys.size() / sizeof(RowKey), key_at, [&](std::size_t at, const float* record) {
    float* row = rows + at * format_.shape.width;
    if (record == nullptr) return format_.write_initial_row(key_at(at), row);
    std::memcpy(row, record + key_floats, format_.row_bytes());
  });
}

void RowStore::apply(std::span<RowPush* const> pushes, std::uint64_t position, std::size_t workers) {
  std::uint64_t samples = 0;
  for (const RowPush* push : pushes) samples += push->samples;
  const auto first = std::ranges::find_if(pushes, [](const RowPush* push) { return push->samples > 0; });
  const double factor = rate_factor(plan_.schedule, position, samples) * (first != pushes.end() ? (*first)->rate : 1);
  factors_ = {.rate = factor * push_scale(plan_, workers, 1, std::nullopt),
              .decay = factor * round_share(plan_, workers, 1),
              .decouples = std::holds_alternative<AdamW>(plan_.rule)};
  step_.reset();
  if (format_.takes_gradients && pushes.size() > 1) return apply_mean(pushes, samples);
  for (RowPush* push : pushes) apply_singly(*push);
}

void RowStore::note(Fate fate, RowPush& push) {
  push.rows_refused += fate == Fate::refused ? 1 : 0;
  push.rows_without_room += fate == Fate::no_room ? 1 : 0;
}

void RowStore::apply_singly(RowPush& push) {
  const auto floats = format_.pushed_floats();
  records_.find_each(
      push.records.size() / floats, [&](std::size_t at) { return key_of(&push.records[at * floats]); },
      [&](std::size_t at, float* record) { note(update(&push.records[at * floats], record), push); });
}

// Each gradient is tested before it is mixed in, so a NaN costs only its sender's part.
void RowStore::apply_mean(std::span<RowPush* const> pushes, std::uint64_t samples) {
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
      if (is_new) std::fill(sum + key_floats, sum + floats, 0);
      for (auto at = key_floats; at < floats; ++at) sum[at] += share * gradient[at];
    }
  }
  boost::unordered_flat_map<RowKey, Fate> failures;
  const auto key_at = [&](std::size_t at) { return key_of(mean_[at]); };
  records_.find_each(mean_.size(), key_at, [&](std::size_t at, float* record) {
    if (const Fate fate = update(mean_[at], record); fate != Fate::applied) failures.emplace(key_at(at), fate);
  });
  for (RowPush* push : pushes) {
    for (std::size_t start = 0; !failures.empty() && start < push->records.size(); start += floats) {
      const auto failure = failures.find(key_of(&push->records[start]));
      if (failure != failures.end() && format_.is_sound(&push->records[start + key_floats]))
        note(failure->second, *push);
    }
  }
}

// `record` is null for a new row.
RowStore::Fate RowStore::update(const float* increment, float* record) {
  if (record == nullptr) format_.write_initial_state(key_of(increment), draft_.data());
  if (record != nullptr) std::memcpy(draft_.data(), record, records_.record_bytes());
  float* row = &draft_[key_floats];
  if (!format_.takes_gradients) format_.add(increment + key_floats, row, format_.shape.width);
  const bool is_sound = format_.takes_gradients ? step_draft(increment + key_floats) : format_.is_sound(row);
  const Fate fate = is_sound ? keep_draft(key_of(increment), record) : Fate::refused;
  if (fate == Fate::applied && changes != nullptr) {
    std::memcpy(draft_.data(), increment, sizeof(RowKey));
    changes->insert(changes->end(), draft_.begin(), draft_.end());
  }
  return fate;
}

void RowStore::put(std::span<const float> records) {
  if (records.size() % draft_.size() != 0) throw running_error("it sent a malformed batch of rows");
  records_.find_each(
      records.size() / draft_.size(), [&](std::size_t at) { return key_of(&records[at * draft_.size()]); },
      [&](std::size_t at, float* record) {
        std::memcpy(draft_.data(), &records[at * draft_.size()], records_.record_bytes());
        (void)keep_draft(key_of(draft_.data()), record);
      });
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
}

RowStore::Fate RowStore::keep_draft(RowKey key, float* record) {
  if (record == nullptr) {
    if (!has_room()) return Fate::no_room;
    const auto [added, is_new] = records_.add(key);
    record = added;
    budget_.used_bytes += is_new ? row_bytes() : 0;
  } else if (is_pinned()) {
    preserve(records_.place_of(key));
  }
  std::memcpy(record + key_floats, &draft_[key_floats], records_.record_bytes() - sizeof(RowKey));
  return Fate::applied;
}

void RowStore::copy(std::size_t place, std::deque<Block>& to) const {
  const auto last = [&]() -> SparseState& { return std::get<RowBlock>(to.back()).rows; };
  if (to.empty() || last().keys.size() * records_.record_bytes() >= block_bytes) {
    to.emplace_back(RowBlock{name_, {.width = format_.shape.width}});
  }
  format_.append(records_[place], last());
}

std::uint64_t RowStore::install(const Block& block) {
  const auto* given = std::get_if<RowBlock>(&block);
  if (given == nullptr) throw running_error("table '{}' has no tensors", name_);
  format_.require_fit(given->rows, "a block");
  std::uint64_t without_room = 0;
  for (std::size_t place = 0; place < given->rows.keys.size(); ++place) {
    const RowKey key = given->rows.keys[place];
    format_.write_record(given->rows, place, draft_.data());
    without_room += keep_draft(key, records_.find(key)) == Fate::no_room ? 1 : 0;
  }
  return without_room;
}

}  // namespace paceline

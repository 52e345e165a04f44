#include "runtime/partition/updater.hpp"

#include <algorithm>
#include <cmath>

#include "kernels/denormals.hpp"
#include "kernels/packed_sum.hpp"

namespace paceline {
namespace {

// Within these limits no rule can overflow a float: the largest intermediate, Adam's rate / (1 - beta1) × m / eps, is
// at most 1e3 × 1e7 × 1e12 × 1e12.
constexpr float tame_value = 1e9F;
constexpr double tame_setting = 1e3;
constexpr double tame_eps = 1e-12;
constexpr double tame_first_share = 1e-7;

kernels::UpdateStep kernel_step(const Add& /*rule*/, const kernels::StepFactors& /*by*/) { return kernels::AddStep{}; }
kernels::UpdateStep kernel_step(const Mean& /*rule*/, const kernels::StepFactors& /*by*/) { return kernels::SumStep{}; }
kernels::UpdateStep kernel_step(const auto& rule, const kernels::StepFactors& by) { return kernels::step_of(rule, by); }

template <class Optimizer>
bool is_tame(const Optimizer& rule, [[maybe_unused]] double factor) {
  bool tame = factor <= tame_value;
  if constexpr (requires { rule.lr; }) tame = rule.lr * factor <= tame_setting && rule.weight_decay <= tame_setting;
  if constexpr (requires { rule.eps; }) tame = tame && rule.eps >= tame_eps;
  if constexpr (requires { rule.beta1; }) tame = tame && 1 - rule.beta1 >= tame_first_share;
  return tame;
}

// As after a change of 0.
void fade(kernels::Trend trend, std::size_t count) {
  [[maybe_unused]] const FlushDenormals flush;
  for (float& value : std::span(trend.values, count)) value *= trend.keep;
}

// Unlike std::max, it keeps a NaN.
float higher(float one, float other) { return other > one || std::isnan(other) ? other : one; }

// Returns its peak. A packed segment's is of no use, since its rule stores nothing.
float weighted_sum(const Segment& segment, std::span<const kernels::Term> terms, float* to) {
  if (segment.halves == Halves::none) return kernels::update(kernels::SumStep{}, {terms, to, to, {}, segment.count});
  const auto type = segment.halves == Halves::bf16 ? kernels::DataType::bf16 : kernels::DataType::f16;
  kernels::sum_packed(type, terms, to, segment.count);
  return 0;
}

}  // namespace

float peak_of_used(const Chunk& chunk, const float* values, std::uint64_t used) {
  float peak = 0;
  for (std::size_t i = 0; i < chunk.segments.size(); ++i) {
    const Segment& segment = chunk.segments[i];
    if (has_bit(used, i)) peak = higher(peak, kernels::peak({values + segment.offset, segment.count}));
  }
  return peak;
}

void merge(const Chunk& chunk, const Rule& rule, const Contribution& first, const Contribution& second, float* to) {
  const bool adds = std::holds_alternative<Add>(rule);
  const auto samples = static_cast<double>(first.samples + second.samples);
  for (std::size_t i = 0; i < chunk.segments.size(); ++i) {
    const Segment& segment = chunk.segments[i];
    std::array<kernels::Term, 2> terms;
    std::size_t count = 0;
    for (const Contribution* part : {&first, &second}) {
      if (!has_bit(part->used, i)) continue;
      const double share = adds ? 1 : static_cast<double>(part->samples) / samples;
      terms[count++] = {part->gradient + segment.offset, static_cast<float>(share)};
    }
    float* sum = to + segment.offset;
    if (count == 1 && terms[0].weight == 1) {  // Bit for bit.
      if (terms[0].values != sum) std::copy_n(terms[0].values, segment.count, sum);
    } else if (count > 0) {
      weighted_sum(segment, std::span(terms).first(count), sum);
    }
  }
}

Contribution sum(const Chunk& chunk, const Rule& rule, std::span<const Contribution> parts, float* to,
                 std::vector<kernels::Term>& terms) {
  Contribution all{parts.front().worker, to};
  for (const auto& part : parts) {
    all.used |= part.used;
    all.samples += part.samples;
    all.position = std::max(all.position, part.position);
  }
  const bool adds = std::holds_alternative<Add>(rule);
  std::optional<FlushDenormals> flush;  // As the optimizers' kernels do.
  if (!adds && !std::holds_alternative<Mean>(rule)) flush.emplace();
  const auto& segments = chunk.segments;
  for (std::size_t i = 0; i < segments.size(); ++i) {
    const auto at = segments[i].offset;
    terms.clear();
    for (const auto& part : parts) {
      const double share = adds ? 1 : static_cast<double>(part.samples) / static_cast<double>(all.samples);
      if (has_bit(part.used, i)) terms.push_back({part.gradient + at, static_cast<float>(share)});
    }
    if (terms.empty()) continue;
    all.peak = higher(all.peak, weighted_sum(segments[i], terms, to + at));
  }
  return all;
}

Updater::Updater(const Plan& plan, std::span<const Chunk> chunks, std::uint32_t workers, WeightStore& store)
    : plan_(plan), chunks_(chunks), store_(store), slot_kinds_(state_slots(plan, workers)) {
  for (const Chunk& chunk : chunks) {
    states_.push_back({.offset = slot_floats_, .steps = std::vector<std::uint32_t>(chunk.segments.size())});
    slot_floats_ += round_up(chunk.count, 64 / sizeof(float));
  }
  for (const Slot& kind : slot_kinds_) {
    const auto& arena = slots_.emplace_back(new_array());
    if (kind.initial == 0) continue;
    std::fill_n(arena->floats(), slot_floats_, kind.initial);
    for (auto& state : states_) state.peak = kind.initial;
  }
  if (has_slot_per_worker(plan)) first_own_slot_ = slots_.size() - workers;
  terms_.reserve(workers);
  if (plan.consistency.quorum || plan.consistency.plugin) gathered_ = new_array();
}

void Updater::set_members(std::uint32_t workers, std::span<const Rank> members) {
  terms_.reserve(members.size());
  if (!has_slot_per_worker(plan_)) return;
  slot_kinds_ = state_slots(plan_, workers);
  slots_.resize(slot_kinds_.size());
  for (std::uint32_t rank = 0; rank < workers; ++rank) {
    auto& own = slots_[first_own_slot_ + rank];
    if (!std::ranges::binary_search(members, Rank{rank})) {
      own.reset();
    } else if (!own) {
      own = new_array();
    }
  }
}

Updater::Update Updater::prepare(std::size_t chunk, std::span<const Contribution> parts, Occasion occasion) const {
  Update update{
      .parts = parts, .weight = occasion.weight, .trend = occasion.trend, .state = {slot(0, chunk), slot(1, chunk)}};
  if (has_slot_per_worker(plan_)) {
    update.state = {slot(first_own_slot_ + parts.front().worker.value, chunk),
                    first_own_slot_ > 0 ? slot(0, chunk) : nullptr};
    update.buffers = static_cast<double>(occasion.members);
  }
  std::uint64_t position = 0;
  for (const auto& part : parts) {
    update.samples += part.samples;
    position = std::max(position, part.position);
  }
  if (!stores()) return update;  // A mean has no rate.
  // A single push stands for its share of a round: in the warm-up, and in AdamW's decay, which is no part of the push.
  const double share = round_share(plan_, occasion.members, occasion.pushes);
  const auto round_samples = static_cast<std::uint64_t>(std::round(static_cast<double>(update.samples) / share));
  const double factor = rate_factor(plan_.schedule, position, round_samples);
  const double own_share = gossips(plan_.consistency) ? 1 : share;  // A replica has one push in each round.
  const double rounds = own_share * std::ranges::max(states_[chunk].steps);
  update.rate_factor = factor * push_scale(plan_, occasion.members, occasion.pushes, rounds) * occasion.weight;
  update.decay_factor = factor * own_share;
  // Counted in samples, which every kind of checkpoint has.
  const double number = 1 + static_cast<double>(position) / std::max(static_cast<double>(update.samples), 1.0);
  update.momentum_factor = number / std::max<double>(number, plan_.schedule.momentum_warmup_updates);
  return update;
}

float Updater::inspect(const Chunk& chunk, const float* gradient, std::uint64_t used) const {
  return stores() ? peak_of_used(chunk, gradient, used) : 0;
}

bool Updater::fits_alone(std::size_t chunk, const Contribution& part, Occasion occasion) {
  return part.peak <= tame_value || rehearse(chunk, prepare(chunk, {&part, 1}, occasion));
}

void Updater::gather(std::size_t chunk, const Contribution& part) {
  Contribution& all = states_[chunk].gathered;
  float* values = gathered_->floats() + states_[chunk].offset;
  merge(chunks_[chunk], plan_.rule, all, part, values);
  all = {part.worker, values, all.used | part.used, all.samples + part.samples, std::max(all.position, part.position)};
}

// Several parts are a round's, whose weight is 1.
Contribution Updater::sum(std::size_t chunk, std::span<const Contribution> parts, float* to) {
  return paceline::sum(chunks_[chunk], plan_.rule, parts, to, terms_);
}

bool Updater::apply(std::size_t chunk, std::span<const Contribution> parts, Occasion occasion) {
  Contribution all;
  if (states_[chunk].gathered.samples > 0) {
    for (const auto& part : parts) gather(chunk, part);
    all = std::exchange(states_[chunk].gathered, {});
    all.peak = inspect(chunks_[chunk], all.gradient, all.used);
    if (!std::isfinite(all.peak)) return false;
    parts = {&all, 1};
  }
  std::uint64_t used = 0;
  for (const auto& part : parts) used |= part.used;
  if (used == 0) {
    const bool is_a_step = std::ranges::any_of(parts, [](const Contribution& part) { return part.samples > 0; });
    if (is_a_step && occasion.trend.values != nullptr) fade(occasion.trend, chunks_[chunk].count);
    return true;
  }
  const Update update = prepare(chunk, parts, occasion);
  if (stores() && !cannot_overflow(chunk, update) && !rehearse(chunk, update)) return false;

  ChunkState& state = states_[chunk];
  const float* weights = store_.weights(chunk);
  state.peak = higher(state.peak, run(chunk, update, weights, store_.next_version(chunk)));
  check(!stores() || std::isfinite(state.peak), "a tame or rehearsed update is finite");
  for (std::size_t i = 0; i < state.steps.size(); ++i) state.steps[i] += has_bit(used, i) ? 1 : 0;
  return true;
}

bool Updater::cannot_overflow(std::size_t chunk, const Update& update) const {
  const double factor = std::max({update.rate_factor, update.decay_factor, update.weight});
  return states_[chunk].peak <= tame_value &&
         std::ranges::all_of(update.parts, [](const Contribution& part) { return part.peak <= tame_value; }) &&
         std::visit([&](const auto& rule) { return is_tame(rule, factor); }, plan_.rule);
}

// Runs the update on copies. Only a job with huge numbers comes here.
bool Updater::rehearse(std::size_t chunk, Update update) {
  const auto count = chunks_[chunk].count;
  rehearsal_.resize(std::max(rehearsal_.size(), count * (1 + update.state.size())));
  update.trend = {};
  float* copy = rehearsal_.data();
  for (float*& state : update.state) {
    copy += count;
    if (state != nullptr) std::copy_n(std::exchange(state, copy), count, copy);
  }
  return std::isfinite(run(chunk, update, store_.weights(chunk), rehearsal_.data()));
}

float Updater::run(std::size_t chunk, const Update& update, const float* weights, float* new_weights) {
  const bool takes_mean = !std::holds_alternative<Add>(plan_.rule);
  const auto& segments = chunks_[chunk].segments;
  float peak = 0;
  for (std::size_t i = 0; i < segments.size(); ++i) {
    const auto at = segments[i].offset;
    kernels::Trend trend = update.trend;
    if (trend.values != nullptr) trend.values += at;
    terms_.clear();
    for (const auto& part : update.parts) {
      const double share =
          takes_mean ? static_cast<double>(part.samples) / static_cast<double>(update.samples) : update.weight;
      if (has_bit(part.used, i)) terms_.push_back({part.gradient + at, static_cast<float>(share)});
    }
    if (terms_.empty()) {
      if (new_weights != weights) std::copy_n(weights + at, segments[i].count, new_weights + at);
      if (trend.values != nullptr) fade(trend, segments[i].count);
      continue;
    }
    if (segments[i].halves != Halves::none) {
      weighted_sum(segments[i], terms_, new_weights + at);
      continue;
    }
    const kernels::StepFactors by{update.rate_factor,
                                  update.decay_factor,
                                  states_[chunk].steps[i] + 1.0,
                                  std::holds_alternative<AdamW>(plan_.rule),
                                  has_slot_per_worker(plan_),
                                  update.buffers,
                                  update.momentum_factor};
    const auto step = std::visit([&](const auto& rule) { return kernel_step(rule, by); }, plan_.rule);
    kernels::Operands operands{terms_, weights + at, new_weights + at, update.state, segments[i].count, trend};
    for (float*& state : operands.state) state = state != nullptr ? state + at : nullptr;
    peak = higher(peak, kernels::update(step, operands));
  }
  return peak;
}

}  // namespace paceline

#include "runtime/consistency/plan.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/errors.hpp"

namespace paceline {
namespace {

constexpr double push_scale_warmup_rounds = 100;

bool is_adam(const Rule& rule) { return std::holds_alternative<Adam>(rule) || std::holds_alternative<AdamW>(rule); }

}  // namespace

// A change of the weights has every worker's push in it, and with momentum the earlier ones too.
double top_k_pull_share(double share) { return std::min(8 * share, max_top_k_share); }

WireShares wire_shares(Compression compression) {
  if (compression.codec == Codec::none) return {};
  if (compression.codec == Codec::top_k) return {compression.share, top_k_pull_share(compression.share)};
  constexpr double scale_bits = 0.25;
  double bits = 16;
  if (compression.codec == Codec::int8) bits = 8 + scale_bits;
  if (compression.codec == Codec::int4) bits = 4 + scale_bits;
  return {bits / 32, bits / 32};
}

bool has_momentum(const Rule& rule) {
  return std::visit(
      [](const auto& settings) {
        if constexpr (requires { settings.momentum; }) return settings.momentum > 0;
        if constexpr (requires { settings.beta1; }) return settings.beta1 > 0;
        return false;
      },
      rule);
}

double rate_factor(const Schedule& schedule, std::uint64_t position, std::uint64_t samples) {
  const auto at = static_cast<double>(position);
  const auto warmup = static_cast<double>(schedule.warmup_samples);
  if (at < warmup) return std::min(1.0, (at + static_cast<double>(samples)) / warmup);
  if (schedule.kind == Schedule::Kind::cosine) {
    const auto total = static_cast<double>(schedule.total_samples);
    return at >= total ? 0 : (1 + std::cos(std::numbers::pi * (at - warmup) / (total - warmup))) / 2;
  }
  if (schedule.kind == Schedule::Kind::step) {
    const std::uint64_t steps_passed = position / schedule.step_samples;
    return std::pow(schedule.gamma, static_cast<double>(steps_passed));
  }
  return 1;
}

// Where late pushes are dropped, an update is all that comes of a round.
double round_share(const Plan& plan, std::size_t workers, std::size_t pushes) {
  const auto& quorum = plan.consistency.quorum;
  if (plan.consistency.in_rounds || (quorum && quorum->drops_late)) return 1;
  return std::min(1.0, static_cast<double>(pushes) / static_cast<double>(workers));
}

// At the start the workers' gradients agree, so P of Adam's steps go P times as far as one, and not √P times.
double adam_push_scale(double share, double rounds) {
  return std::lerp(share, std::sqrt(share), std::min(1.0, rounds / push_scale_warmup_rounds));
}

double push_scale(const Plan& plan, std::size_t workers, std::size_t pushes, std::optional<double> rounds) {
  if (plan.consistency.in_rounds) return 1;
  if (plan.consistency.push_scale) return *plan.consistency.push_scale * static_cast<double>(pushes);
  const double share = round_share(plan, workers, pushes);
  if (std::holds_alternative<Sgd>(plan.rule)) return share;
  // An adaptive rule divides by the gradient's own size, which is larger by up to √P for a P-th of the batch.
  return is_adam(plan.rule) && rounds ? adam_push_scale(share, *rounds) : std::sqrt(share);
}

double look_ahead_of(const Plan& plan) {
  const Consistency& consistency = plan.consistency;
  if (consistency.in_rounds || gossips(consistency)) return 0;
  if (consistency.look_ahead) return *consistency.look_ahead;
  // DANA's step looks ahead already. More harms plain SGD, and gains SGD with momentum too little for its cost.
  return is_adam(plan.rule) && has_slot_per_worker(plan) && !consistency.plugin ? 1 : 0;
}

bool has_slot_per_worker(const Plan& plan) {
  const Consistency& consistency = plan.consistency;
  return has_momentum(plan.rule) && !consistency.in_rounds && !consistency.quorum && !gossips(consistency) &&
         (consistency.correction == Correction::automatic || consistency.correction == Correction::dana);
}

std::vector<Slot> state_slots(const Plan& plan, std::uint32_t workers) {
  if (const auto* adagrad = std::get_if<AdaGrad>(&plan.rule))
    return {{"sum", adagrad->initial_accumulator_value, true}};
  if (!is_adam(plan.rule) && !has_momentum(plan.rule)) return {};
  const char* momentum = is_adam(plan.rule) ? "exp_avg" : "momentum_buffer";
  std::vector<Slot> slots;
  if (!has_slot_per_worker(plan)) slots.push_back({momentum});
  if (is_adam(plan.rule)) slots.push_back({"exp_avg_sq", 0, true});
  for (std::uint32_t rank = 0; has_slot_per_worker(plan) && rank < workers; ++rank) {
    slots.push_back({.name = fmt::format("{}/{}", momentum, rank), .worker = rank});
  }
  return slots;
}

}  // namespace paceline

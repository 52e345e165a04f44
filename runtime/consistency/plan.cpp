#include "runtime/consistency/plan.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/errors.hpp"

namespace paceline {
namespace {

// Each comparison is written so that NaN fails it.
void require_size(double value, const char* name) {
  if (!(value >= 0 && std::isfinite(value)))
    throw input_error("{} is {}, but must be finite and at least 0", name, value);
}

void require_positive(double value, const char* name) {
  if (!(value > 0 && std::isfinite(value))) throw input_error("{} is {}, but must be finite and above 0", name, value);
}

void require_share(double value, const char* name) {
  if (!(value >= 0 && value < 1)) throw input_error("{} is {}, but must be at least 0 and below 1", name, value);
}

template <class Optimizer>
void validate_rule(const Optimizer& rule) {
  if constexpr (requires { rule.lr; }) {
    require_size(rule.lr, "lr");
    require_size(rule.weight_decay, "weight_decay");
  }
  if constexpr (requires { rule.momentum; }) {
    require_share(rule.momentum, "momentum");
    if (rule.nesterov && rule.momentum == 0) throw input_error("nesterov needs a momentum above 0");
  }
  if constexpr (requires { rule.beta1; }) {
    require_share(rule.beta1, "beta1");
    require_share(rule.beta2, "beta2");
  }
  if constexpr (requires { rule.eps; }) require_positive(rule.eps, "eps");
  if constexpr (requires { rule.lr_decay; }) {
    require_size(rule.lr_decay, "lr_decay");
    require_size(rule.initial_accumulator_value, "initial_accumulator_value");
  }
}

void validate(const Schedule& schedule) {
  if (schedule.kind > Schedule::Kind::step) throw input_error("the schedule is of no known kind");
  if (schedule.kind == Schedule::Kind::cosine && schedule.total_samples == 0) {
    throw input_error("a cosine schedule needs total_samples");
  }
  if (schedule.kind == Schedule::Kind::step) {
    if (schedule.step_samples == 0) throw input_error("a step schedule needs step_samples");
    require_size(schedule.gamma, "gamma");
  }
}

}  // namespace

void validate(const Plan& plan) {
  std::visit([](const auto& rule) { validate_rule(rule); }, plan.rule);
  validate(plan.schedule);
  if (plan.consistency.push_scale) require_positive(*plan.consistency.push_scale, "push_scale");
  if (plan.consistency.in_rounds && plan.consistency.staleness != 0U) {
    throw input_error("updates in rounds have a staleness of 0; use bsp(), ssp() or asp()");
  }
  if (!plan.consistency.in_rounds && (plan.consistency.on_ring || std::holds_alternative<Mean>(plan.rule))) {
    throw input_error("a ring and the rule Mean both need updates in rounds; use bsp() or allreduce()");
  }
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

double push_scale(const Plan& plan, std::size_t workers) {
  if (plan.consistency.in_rounds) return 1;
  if (plan.consistency.push_scale) return *plan.consistency.push_scale;
  // An adaptive rule divides by the gradient's own size, which is larger by up to √P for a P-th of the batch.
  const auto count = static_cast<double>(workers);
  return std::holds_alternative<Sgd>(plan.rule) ? 1 / count : 1 / std::sqrt(count);
}

bool has_slot_per_worker(const Plan& plan) {
  const auto* sgd = std::get_if<Sgd>(&plan.rule);
  return sgd != nullptr && sgd->momentum > 0 && !plan.consistency.in_rounds;
}

std::vector<Slot> state_slots(const Plan& plan, std::uint32_t workers) {
  if (has_slot_per_worker(plan)) {
    std::vector<Slot> slots(workers);
    for (std::uint32_t rank = 0; rank < workers; ++rank) slots[rank].name = fmt::format("momentum_buffer/{}", rank);
    return slots;
  }
  if (const auto* sgd = std::get_if<Sgd>(&plan.rule)) {
    return sgd->momentum > 0 ? std::vector<Slot>{{"momentum_buffer"}} : std::vector<Slot>{};
  }
  if (const auto* adagrad = std::get_if<AdaGrad>(&plan.rule))
    return {{"sum", adagrad->initial_accumulator_value, true}};
  if (std::holds_alternative<Add>(plan.rule) || std::holds_alternative<Mean>(plan.rule)) return {};
  return {{"exp_avg"}, {"exp_avg_sq", 0, true}};
}

}  // namespace paceline

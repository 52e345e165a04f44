#include <cmath>

#include "base/errors.hpp"
#include "runtime/consistency/plan.hpp"

namespace paceline {
namespace {

constexpr double most_look_ahead = 100;
constexpr std::uint32_t most_fragments = 1000;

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

void validate_scheduler(const Consistency& consistency) {
  constexpr std::uint32_t most_stretch = 1000;
  if (consistency.in_rounds && (consistency.stretch > 0 || consistency.quorum || consistency.plugin)) {
    throw input_error(
        "a round takes every worker's push, so it can have no stretch, quorum or plugin; start from asp()");
  }
  if (gossips(consistency) && (consistency.stretch > 0 || consistency.quorum || consistency.plugin)) {
    throw input_error("gossip has no shard to run a stretch, a quorum or a plugin");
  }
  if (consistency.stretch > (consistency.staleness ? most_stretch : 0)) {
    throw input_error("a stretch needs a staleness bound, and is at most {}", most_stretch);
  }
  if (consistency.quorum && (consistency.quorum->pushes == 0 || consistency.staleness || consistency.plugin)) {
    throw input_error("a quorum needs at least one push, and goes with neither a staleness bound nor a plugin");
  }
}

void validate_compression(const Consistency& consistency) {
  const auto [codec, share] = consistency.compression;
  if (codec == Codec::none) return;
  if (codec > Codec::int4) throw input_error("the codec is of no known kind");
  if (!(share > 0 && share <= max_top_k_share)) {
    throw input_error("the share for top-k is {}, but must be above 0 and at most {}", share, max_top_k_share);
  }
  const auto name = codec_names()[static_cast<std::size_t>(codec)];
  if (gossips(consistency)) {
    throw input_error("{} cannot serve gossip, whose peers send whole weights; use streaming-diloco or bsp", name);
  }
  if (consistency.on_ring) {
    throw input_error("{} cannot serve a ring, which would round each partial sum again; use bsp", name);
  }
  if (consistency.quorum && consistency.quorum->drops_late) {
    throw input_error(
        "{} cannot serve a quorum that drops late pushes, since each holds what earlier ones left out; use "
        "one that keeps them, such as k-async",
        name);
  }
}

void validate_look_ahead(const Plan& plan) {
  const double ahead = plan.consistency.look_ahead.value_or(0);
  if (!(ahead >= 0 && ahead <= most_look_ahead)) {
    throw input_error("look_ahead is {}, but must be from 0 to {}", ahead, most_look_ahead);
  }
  if (ahead == 0 || plan.consistency.in_rounds) return;
  if (gossips(plan.consistency)) throw input_error("look_ahead is for stale pushes, and gossip has none");
  if (std::holds_alternative<Add>(plan.rule)) {
    throw input_error("look_ahead is for an optimizer's weights; a table with the rule Add is always read as it is");
  }
  if (plan.consistency.quorum && plan.consistency.quorum->drops_late) {
    throw input_error("look_ahead is for stale pushes, and {} drops those", mode_of(plan.consistency));
  }
}

// Null if it suits.
const char* objection_to_correction(const Plan& plan) {
  const Consistency& consistency = plan.consistency;
  const auto correction = consistency.correction;
  if (correction == Correction::automatic || correction == Correction::none) return nullptr;
  if (consistency.in_rounds) return "no push is stale in a round";
  if (gossips(consistency)) return "under gossip, each worker applies its own push at once";
  if (consistency.quorum) return "it is for single pushes, and a quorum applies their mean";
  if (std::holds_alternative<Add>(plan.rule)) return "it is for gradients, and the rule Add takes pushes as they are";
  if (correction == Correction::dana) return has_momentum(plan.rule) ? nullptr : "it needs a rule with momentum";
  if (consistency.plugin) return "a plugin weights its updates itself";
  if (correction == Correction::dynsgd && !std::holds_alternative<Sgd>(plan.rule)) {
    return "it takes back parts of earlier steps, which needs SGD, whose steps are in proportion to their gradients";
  }
  return nullptr;
}

}  // namespace

void validate(const Plan& plan) {
  std::visit([](const auto& rule) { validate_rule(rule); }, plan.rule);
  validate(plan.schedule);
  if (plan.consistency.push_scale) require_positive(*plan.consistency.push_scale, "push_scale");
  if (const auto strength = plan.consistency.correction_strength) require_positive(*strength, "correction_strength");
  validate_scheduler(plan.consistency);
  validate_compression(plan.consistency);
  validate_look_ahead(plan);
  const auto correction = static_cast<std::size_t>(plan.consistency.correction);
  if (correction >= correction_names().size()) throw input_error("the correction is of no known kind");
  if (const char* why = objection_to_correction(plan)) {
    throw input_error("the correction {} makes no sense here: {}", correction_names()[correction], why);
  }
  if (plan.consistency.in_rounds && plan.consistency.staleness != 0U) {
    throw input_error("updates in rounds have a staleness of 0; use bsp(), ssp() or asp()");
  }
  if (!plan.consistency.in_rounds && std::holds_alternative<Mean>(plan.rule)) {
    throw input_error("the rule Mean needs updates in rounds; use bsp() or allreduce()");
  }
  if (const auto fragments = plan.consistency.fragments; fragments < 1 || fragments > most_fragments) {
    throw input_error("fragments is {}, but must be from 1 to {}", fragments, most_fragments);
  }
}

}  // namespace paceline

#include "python/core/conversions.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <cmath>

#include "base/errors.hpp"
#include "runtime/wire/role.hpp"

namespace paceline::python {
namespace {

namespace nb = nanobind;

template <class Value>
void read(nb::handle object, const char* name, Value& value) {
  if (nb::try_cast(object.attr(name), value)) return;
  throw input_error("{} cannot be {}", name, nb::repr(object.attr(name)).c_str());
}

template <class Value>
Value field(nb::handle object, const char* name) {
  Value value{};
  read(object, name, value);
  return value;
}

std::chrono::milliseconds time_in(nb::handle role, const char* name) {
  const auto seconds = field<double>(role, name);
  if (!(seconds >= 0)) throw input_error("{} is {}, but must be at least 0", name, seconds);
  return std::chrono::milliseconds(std::llround(std::min(seconds, 1e9) * 1000));
}

// A bool would pass for a number.
template <class Value>
bool try_setting(nb::handle given, Value& value) {
  return nb::isinstance<nb::bool_>(given) == std::is_same_v<Value, bool> && nb::try_cast(given, value);
}

template <class Value>
bool try_setting(nb::handle given, std::optional<Value>& value) {
  return try_setting(given, value.emplace());
}

RdmaSettings rdma_of(nb::handle given) {
  if (!nb::isinstance<nb::dict>(given)) throw input_error("rdma is {}, but must be a dict", nb::repr(given).c_str());
  RdmaSettings settings;
  auto fields = settings.fields();
  fields.push_back({"rdma.near", &settings.near});
  for (const auto& entry : nb::borrow<nb::dict>(given)) {
    const std::string name = nb::str(entry.first).c_str();
    const auto found = std::ranges::find(fields, name, &RdmaSettings::Field::name);
    if (found == fields.end())
      throw input_error("rdma has no setting '{}'; see docs/reference/rdma.md for those that it has", name);
    if (!std::visit([&](auto* value) { return try_setting(entry.second, *value); }, found->value)) {
      throw input_error("{} cannot be {}", found->key, nb::repr(entry.second).c_str());
    }
  }
  return settings;
}

template <class Optimizer>
Rule optimizer_of(nb::handle settings) {
  Optimizer rule;
  read(settings, "lr", rule.lr);
  read(settings, "weight_decay", rule.weight_decay);
  if constexpr (requires { rule.momentum; }) {
    read(settings, "momentum", rule.momentum);
    read(settings, "nesterov", rule.nesterov);
  }
  if constexpr (requires { rule.eps; }) read(settings, "eps", rule.eps);
  if constexpr (requires { rule.beta1; }) {
    std::tie(rule.beta1, rule.beta2) = field<std::pair<double, double>>(settings, "betas");
  }
  if constexpr (requires { rule.lr_decay; }) {
    read(settings, "lr_decay", rule.lr_decay);
    read(settings, "initial_accumulator_value", rule.initial_accumulator_value);
  }
  return rule;
}

Rule rule_of(nb::handle rule) {
  const auto is = [&](const char* kind) { return nb::isinstance(rule, nb::module_::import_("paceline").attr(kind)); };
  if (is("Add")) return Add{};
  if (is("Mean")) return Mean{};
  if (is("Sgd")) return optimizer_of<Sgd>(rule);
  if (is("Adam")) return optimizer_of<Adam>(rule);
  if (is("AdamW")) return optimizer_of<AdamW>(rule);
  if (is("AdaGrad")) return optimizer_of<AdaGrad>(rule);
  throw input_error("the rule is {}, but must be a paceline.Add, Mean, Sgd, Adam, AdamW or AdaGrad",
                    nb::repr(rule).c_str());
}

}  // namespace

Options options_of(nb::handle role) {
  Options options{.gathers_states = false};
  read(role, "coordinator", options.coordinator);
  read(role, "rank", options.rank);
  read(role, "workers", options.workers);
  read(role, "min_workers", options.min_workers);
  read(role, "replicas", options.replicas);
  read(role, "shards", options.shards);
  read(role, "job", options.job);
  read(role, "address", options.address);
  read(role, "advertise", options.advertise);
  read(role, "metrics", options.metrics);
  options.run_folder = field<std::string>(role, "out");
  read(role, "trace", options.trace);
  options.timeouts = {time_in(role, "join_seconds"), time_in(role, "silence_seconds"), time_in(role, "wait_seconds")};
  options.transport = transport_called(field<std::string>(role, "transport"));
  options.encryption = encryption_called(field<std::string>(role, "encryption"));
  options.rdma = rdma_of(role.attr("rdma"));
  return validated(options);  // Before any rank waits for another.
}

RowSpec row_spec_of(nb::handle rows) {
  RowSpec spec;
  read(rows, "width", spec.width);
  if (field<bool>(rows, "is_normal")) spec.initial.kind = Initialiser::Kind::normal;
  read(rows, "mean", spec.initial.mean);
  read(rows, "spread", spec.initial.spread);
  read(rows, "seed", spec.initial.seed);
  read(rows, "shard_bytes", spec.shard_bytes);
  read(rows, "cache_bytes", spec.cache_bytes);
  read(rows, "admit_after", spec.admit_after);
  spec.expire_after = field<std::optional<std::uint64_t>>(rows, "expire_after").value_or(0);
  read(rows, "counter_bytes", spec.counter_bytes);
  return spec;
}

Plan plan_of(nb::handle plan) {
  ModeSettings settings;
  read(plan, "staleness", settings.staleness);
  read(plan, "stretch", settings.stretch);
  read(plan, "quorum", settings.quorum);
  Plan result{rule_of(plan.attr("rule")), mode_preset(field<std::string>(plan, "consistency"), settings)};
  read(plan, "push_scale", result.consistency.push_scale);
  read(plan, "momentum_warmup_updates", result.schedule.momentum_warmup_updates);
  read(plan, "fragments", result.consistency.fragments);
  read(plan, "look_ahead", result.consistency.look_ahead);
  result.consistency.correction = correction_called(field<std::string>(plan, "correction"));
  result.consistency.compression = {codec_called(field<std::string>(plan, "compression")),
                                    field<double>(plan, "top_k_share")};
  validate(result);
  return result;
}

}  // namespace paceline::python

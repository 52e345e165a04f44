// A scheduler of your own. It weighs a push down by its age, drops one that is too old, and keeps workers together.
// docs/reference/consistency.md says how to build and use it.

#include <algorithm>
#include <stdexcept>

#include <paceline/policy.hpp>

namespace {

struct Forgetful final : paceline::Policy {
  Decision on_push(const Push& push) override {
    const double rounds = static_cast<double>(push.staleness) / push.workers;
    if (rounds > oldest) return {Decision::Action::drop};
    return {Decision::Action::apply, 1 / std::max(rounds, 1.0)};
  }

  [[nodiscard]] bool may_read(const Read& read) const override { return read.lead <= lead; }

  double oldest = 4;  // In rounds of one push from each worker.
  std::uint64_t lead = 16;
};

}  // namespace

extern "C" paceline::Policy* paceline_policy_1(const paceline::PolicySettings& settings) {
  Forgetful policy;
  for (const auto& [name, value] : settings) {
    if (name == "oldest") {
      policy.oldest = std::stod(value);
    } else if (name == "lead") {
      policy.lead = std::stoull(value);
    } else {
      throw std::invalid_argument("it has the settings oldest and lead, but not " + name);
    }
  }
  return new Forgetful(policy);
}

#include <array>

#include "base/names.hpp"
#include "runtime/consistency/plan.hpp"

namespace paceline {

Consistency bsp() { return {.in_rounds = true, .staleness = 0}; }
Consistency ssp(std::uint32_t staleness) { return {.in_rounds = false, .staleness = staleness}; }
Consistency asp() { return {.in_rounds = false, .staleness = std::nullopt}; }
Consistency allreduce() { return {.in_rounds = true, .staleness = 0, .on_ring = true}; }
Consistency gossip(std::uint32_t staleness) { return {.in_rounds = false, .staleness = staleness, .on_ring = true}; }

std::span<const std::string_view> correction_names() {
  static constexpr std::array<std::string_view, 7> names{"auto",  "none",   "dana",   "scaled",
                                                         "dutta", "dynsgd", "dc-asgd"};
  return names;
}

std::span<const std::string_view> codec_names() {
  static constexpr std::array<std::string_view, 6> names{"none", "bf16", "fp16", "top-k", "int8", "int4"};
  return names;
}

Correction correction_called(std::string_view name) {
  return value_called<Correction>(name, correction_names(), "correction");
}
Codec codec_called(std::string_view name) { return value_called<Codec>(name, codec_names(), "compression"); }

std::span<const std::string_view> mode_names() {
  static constexpr std::array<std::string_view, 10> names{
      "bsp", "ssp", "asp", "allreduce", "dssp", "k-sync", "k-batch-sync", "k-async", "k-batch-async", "gossip"};
  return names;
}

Consistency mode_preset(std::string_view mode, const ModeSettings& settings) {
  const auto quorum = [&](bool distinct, bool drops_late) {
    return Consistency{
        .in_rounds = false, .staleness = std::nullopt, .quorum = Quorum{settings.quorum, distinct, drops_late}};
  };
  if (mode == "bsp") return bsp();
  if (mode == "ssp") return ssp(settings.staleness);
  if (mode == "asp") return asp();
  if (mode == "allreduce") return allreduce();
  if (mode == "gossip") return gossip(settings.staleness);
  if (mode == "dssp") return {.in_rounds = false, .staleness = settings.staleness, .stretch = settings.stretch};
  if (mode == "k-sync") return quorum(true, true);
  if (mode == "k-batch-sync") return quorum(false, true);
  if (mode == "k-async") return quorum(true, false);
  if (mode == "k-batch-async") return quorum(false, false);
  throw input_error("there is no mode '{}'; choose from {}", mode, fmt::join(mode_names(), ", "));
}

std::string_view mode_of(const Consistency& consistency) {
  if (consistency.plugin) return "plugin";
  const auto traits = [](const Consistency& each) {
    const Quorum quorum = each.quorum.value_or(Quorum());
    return std::array{each.in_rounds,          each.on_ring,    each.staleness.has_value(), each.stretch > 0,
                      each.quorum.has_value(), quorum.distinct, quorum.drops_late};
  };
  for (const auto mode : mode_names()) {
    if (traits(mode_preset(mode)) == traits(consistency)) return mode;
  }
  return "custom";
}

}  // namespace paceline

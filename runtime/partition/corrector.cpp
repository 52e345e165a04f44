#include "runtime/partition/corrector.hpp"

#include <algorithm>
#include <cmath>

namespace paceline {
namespace {

constexpr float dutta_strength = 0.005F;
constexpr float dc_asgd_strength = 0.04F;

bool keeps_arrays(Correction correction) {
  return correction == Correction::dutta || correction == Correction::dynsgd || correction == Correction::dc_asgd;
}

}  // namespace

Corrector::Corrector(const Plan& plan, std::span<const Chunk> chunks, std::size_t table_floats)
    : correction_(plan.consistency.correction),
      strength_(plan.consistency.correction_strength.value_or(correction_ == Correction::dutta ? dutta_strength
                                                                                               : dc_asgd_strength)),
      is_adaptive_(!std::holds_alternative<Sgd>(plan.rule)),
      chunks_(chunks),
      table_floats_(table_floats),
      offsets_{0},
      corrected_(keeps_arrays(correction_) ? largest_bytes(chunks) / sizeof(float) : 0) {
  for (const Chunk& chunk : chunks) offsets_.push_back(offsets_.back() + chunk.count);
}

void Corrector::restart(std::uint32_t workers, std::span<const Rank> members) {
  members_ = members.size();
  if (!keeps_arrays(correction_)) return;
  places_.resize(workers);
  for (std::uint32_t place = 0; place < members_; ++place) places_[members[place].value] = place;
  while (arrays_.size() < members_) arrays_.push_back(Arena::allocate(offsets_.back() * sizeof(float), Sharing::none));
  cohorts_.assign(chunks_.size() * members_, {});
  cohort_of_.assign(cohorts_.size(), 0);
  for (std::size_t first = 0; first < cohorts_.size(); first += members_) {
    cohorts_[first].readers = static_cast<std::uint32_t>(members_);
  }
}

float* Corrector::array(std::size_t place, std::size_t chunk) const {
  return arrays_[place]->floats() + offsets_[chunk];
}

void Corrector::on_read(std::size_t chunk, Rank worker, const float* weights, Clock highest) {
  if (!keeps_arrays(correction_)) return;
  const auto place = places_[worker.value];
  if (correction_ != Correction::dynsgd) {
    std::copy_n(weights, chunks_[chunk].count, array(place, chunk));
    return;
  }
  // Each worker is in one cohort, so once it has left its own, one is free.
  const auto cohorts = std::span(cohorts_).subspan(chunk * members_, members_);
  auto& own = cohort_of_[chunk * members_ + place];
  --cohorts[own].readers;
  auto found = std::ranges::find(cohorts, highest, &Cohort::clock);
  if (found == cohorts.end()) {
    found = std::ranges::find(cohorts, 0U, &Cohort::readers);
    *found = {.clock = highest};
  }
  ++found->readers;
  own = static_cast<std::uint32_t>(found - cohorts.begin());
}

void Corrector::for_each_used(std::size_t chunk, const Contribution& push, const auto& visit) const {
  const auto& segments = chunks_[chunk].segments;
  for (std::size_t i = 0; i < segments.size(); ++i) {
    const auto end = has_bit(push.used, i) ? segments[i].offset + segments[i].count : 0;
    for (auto at = segments[i].offset; at < end; ++at) visit(at);
  }
}

// A single push is scaled by 1/P anyway. Two of these stand in the place of that, and so take it out again.
double Corrector::correct(std::size_t chunk, Contribution& push, const float* weights, std::uint64_t staleness) {
  const auto members = static_cast<float>(members_);
  if (correction_ == Correction::scaled) {
    const double factor = members / static_cast<double>(std::max<std::uint64_t>(staleness, 1));
    return is_adaptive_ ? std::sqrt(factor) : factor;
  }
  if (!keeps_arrays(correction_) || push.used == 0) return 1;
  const auto place = places_[push.worker.value];
  const float* read = array(place, chunk);
  if (correction_ == Correction::dutta) {
    double distance = 0;
    double floats = 0;
    for_each_used(chunk, push, [&](std::size_t at) {
      distance += std::pow(double{weights[at]} - read[at], 2);
      ++floats;
    });
    const double allowed = strength_ * floats / static_cast<double>(table_floats_);
    return distance > allowed ? allowed / distance : 1;
  }
  float* to = corrected_.data();
  const float* g = std::exchange(push.gradient, to);
  if (correction_ == Correction::dc_asgd) {
    const float strength = strength_;
    for_each_used(chunk, push,
                  [=](std::size_t at) { to[at] = g[at] + strength * g[at] * g[at] * (weights[at] - read[at]); });
    return 1;
  }
  const auto cohort = cohort_of_[chunk * members_ + place];
  const auto pushes = ++cohorts_[chunk * members_ + cohort].pushes;
  float* mean = array(cohort, chunk);
  if (pushes == 1) std::fill_n(mean, chunks_[chunk].count, 0.0F);
  for_each_used(chunk, push, [=, share = 1 / static_cast<float>(pushes)](std::size_t at) {
    const float change = (g[at] - mean[at]) * share;
    mean[at] += change;
    to[at] = change * members;
  });
  return 1;
}

}  // namespace paceline

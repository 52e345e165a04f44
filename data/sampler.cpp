#include "data/sampler.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "base/errors.hpp"
#include "data/strata.hpp"

namespace paceline::data {
namespace {

// A stratum's running loss is a mean over about so many of its samples.
constexpr double remembered_samples = 100;
// This share of the draws ignores the losses, so no weight is above its inverse.
constexpr double plain_share = 0.5;

std::mt19937_64 random_for(Start start, std::uint64_t turn) {
  std::seed_seq words{start.seed, start.seed >> 32, std::uint64_t{start.rank}, turn};
  return std::mt19937_64(words);
}

class RoundSampler final : public Sampler {
 public:
  RoundSampler(std::vector<Part> strata, Start start) : strata_(std::move(strata)), start_(start) {
    std::size_t size = 0;
    for (const Part& stratum : strata_) size += stratum.size();
    round_ = start.drawn / size;
    position_ = start.drawn % size;
    shuffle();
  }

  Draw next(std::size_t count) override {
    Draw draw;
    draw.samples.reserve(count);
    while (draw.samples.size() < count) {
      if (position_ == order_.size()) {
        ++round_;
        shuffle();
        position_ = 0;
      }
      if (draw.samples.empty()) draw.seed = round_seed_ + position_;
      draw.samples.push_back(order_[position_++]);
    }
    return draw;
  }

  void note(std::span<const std::uint32_t> /*samples*/, std::span<const float> /*losses*/) override {}

 private:
  void shuffle() {
    auto random = random_for(start_, round_);
    std::vector<std::pair<double, std::uint32_t>> timed;
    for (const Part& stratum : strata_) {
      order_ = stratum;
      std::ranges::shuffle(order_, random);
      if (strata_.size() == 1) break;
      double time = std::uniform_real_distribution<double>()(random);
      for (const auto sample : order_) timed.emplace_back(time++ / static_cast<double>(stratum.size()), sample);
    }
    if (!timed.empty()) order_.clear();
    std::ranges::sort(timed);
    for (const auto& [time, sample] : timed) order_.push_back(sample);
    round_seed_ = random();
  }

  std::vector<Part> strata_;
  Start start_;
  std::uint64_t round_ = 0;
  std::size_t position_ = 0;
  Part order_;
  std::uint64_t round_seed_ = 0;
};

class LossAwareSampler final : public Sampler {
 public:
  LossAwareSampler(const Part& part, Start start, std::vector<std::uint32_t> stratum_of)
      : stratum_of_(std::move(stratum_of)), random_(random_for(start, start.drawn)) {
    for (Part& members : grouped(part, stratum_of_)) {
      const double share = static_cast<double>(members.size()) / static_cast<double>(part.size());
      strata_.push_back({std::move(members), share});
    }
  }

  // Systematic sampling: evenly spaced points with one random offset, so a stratum gets its due to within one sample.
  Draw next(std::size_t count) override {
    double known = 0;
    double mean_loss = 0;
    for (const Stratum& stratum : strata_) {
      known += stratum.seen > 0 ? stratum.share : 0;
      mean_loss += stratum.share * stratum.loss;
    }
    std::vector<std::pair<std::uint32_t, float>> drawn;
    double due = std::uniform_real_distribution<double>()(random_);
    for (Stratum& stratum : strata_) {
      const double relative = stratum.seen > 0 && mean_loss > 0 ? stratum.loss * known / mean_loss : 1;
      const double boost = plain_share + (1 - plain_share) * relative;
      due += static_cast<double>(count) * stratum.share * boost;
      // The last stratum is never empty, and takes what rounding has left.
      const auto until = &stratum == &strata_.back() ? count : std::min(count, static_cast<std::size_t>(due));
      while (drawn.size() < until) drawn.emplace_back(take(stratum), static_cast<float>(1 / boost));
    }
    std::ranges::shuffle(drawn, random_);  // A caller may cut one draw into many batches.
    Draw draw{.seed = random_()};
    for (const auto& [sample, weight] : drawn) {
      draw.samples.push_back(sample);
      draw.weights.push_back(weight);
    }
    return draw;
  }

  void note(std::span<const std::uint32_t> samples, std::span<const float> losses) override {
    for (std::size_t at = 0; at < samples.size(); ++at) {
      if (!std::isfinite(losses[at])) continue;
      Stratum& stratum = strata_[stratum_of_[samples[at]]];
      stratum.seen = std::min(stratum.seen + 1, remembered_samples);
      stratum.loss += (std::max(losses[at], 0.0F) - stratum.loss) / stratum.seen;
    }
  }

 private:
  struct Stratum {
    Part members;
    double share = 0;
    double loss = 0;
    double seen = 0;
    std::size_t left = 0;
  };

  std::uint32_t take(Stratum& stratum) {
    if (stratum.left == 0) {
      std::ranges::shuffle(stratum.members, random_);
      stratum.left = stratum.members.size();
    }
    return stratum.members[--stratum.left];
  }

  std::vector<std::uint32_t> stratum_of_;
  std::vector<Stratum> strata_;
  std::mt19937_64 random_;
};

}  // namespace

std::span<const std::string_view> batching_names() {
  static constexpr std::array<std::string_view, 3> names{"shuffled", "representative", "loss-aware"};
  return names;
}

std::unique_ptr<Sampler> round_sampler(Part part, Start start, std::span<const std::uint32_t> strata) {
  std::vector<Part> groups;
  if (strata.empty()) {
    groups.push_back(std::move(part));
  } else {
    groups = grouped(part, strata);
  }
  return std::make_unique<RoundSampler>(std::move(groups), start);
}

std::unique_ptr<Sampler> loss_aware_sampler(const Part& part, Start start, std::vector<std::uint32_t> strata) {
  return std::make_unique<LossAwareSampler>(part, start, std::move(strata));
}

std::unique_ptr<Sampler> sampler_called(std::string_view batching, const Samples& samples,
                                        const Normalisation& normalisation, const std::vector<std::uint32_t>& strata,
                                        Part part, Start start) {
  if (batching == "shuffled") return round_sampler(std::move(part), start);
  if (batching == "representative") {
    const auto subclasses = find_subclasses(samples, normalisation, part, start.seed);
    return round_sampler(std::move(part), start, subclasses);
  }
  check(batching == "loss-aware", "the batching's name was checked");
  return loss_aware_sampler(part, start,
                            std::ranges::max(strata) > 0 || samples.labels.empty() ? strata : samples.labels);
}

}  // namespace paceline::data

// Every rule against a plain reference in double precision, written from the algorithms in torch.optim's manual.

#include "runtime/partition/updater.hpp"

#include <cmath>
#include <limits>
#include <numbers>
#include <random>

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include "runtime/partition/chunk_store.hpp"
#include "runtime/partition/dense_partition.hpp"

namespace paceline {
namespace {

constexpr std::size_t count = 131;
constexpr std::uint32_t workers = 4;

struct Reference {
  void step(const Add& /*rule*/, double g) { w += g; }
  void step(const Mean& /*rule*/, double g) { w = g; }

  void step(const Sgd& rule, double g) {
    g += rule.weight_decay * w;
    double& buffer = m[single ? worker : 0];
    buffer = rule.momentum * buffer + g;
    w -= rule.lr * (single ? 1.0 / workers : 1) * (rule.nesterov || single ? g + rule.momentum * buffer : buffer);
  }

  void step(const Adam& rule, double g) { adam(rule, g + rule.weight_decay * w); }

  void step(const AdamW& rule, double g) {
    w -= rule.lr * (single ? 1.0 / workers : 1) * rule.weight_decay * w;
    adam(rule, g);
  }

  void adam(const auto& rule, double g) {
    double& first = m[single ? worker : 0];
    first = rule.beta1 * first + (1 - rule.beta1) * g;
    v = rule.beta2 * v + (1 - rule.beta2) * g * g;
    const double ahead =
        (rule.beta1 * first + (1 - rule.beta1) * g) / (1 - std::pow(rule.beta1, (t - 1) / workers + 2));
    const double scale = single ? std::lerp(1.0 / workers, adaptive_scale(), (t - 1) / workers / 100) : 1;
    w -= rule.lr * scale * (single ? ahead : first / (1 - std::pow(rule.beta1, t))) /
         (std::sqrt(v / (1 - std::pow(rule.beta2, t))) + rule.eps);
  }

  void step(const AdaGrad& rule, double g) {
    if (t == 1) v = rule.initial_accumulator_value;
    g += rule.weight_decay * w;
    v += g * g;
    w -= rule.lr * adaptive_scale() / (1 + (t - 1) * rule.lr_decay) * g / (std::sqrt(v) + rule.eps);
  }

  [[nodiscard]] double adaptive_scale() const { return single ? 1 / std::sqrt(workers) : 1; }

  bool single = false;
  std::uint32_t worker = 0;
  double t = 0;
  double w = 0;
  std::array<double, workers> m{};
  double v = 0;
};

struct Rig {
  explicit Rig(const Plan& plan) : updater(plan, chunks, workers, store) {}

  bool push(const std::vector<float>& gradient) {
    const std::array parts{Contribution{{}, gradient.data(), 1, 1, 0, kernels::peak(gradient)}};
    return updater.apply(0, parts, {workers});
  }

  std::vector<Chunk> chunks{{.count = count, .segments = {{.count = count}}}};
  ChunkStore store{1, count * sizeof(float), 1};
  Updater updater;
};

void expect_reference(const Rule& rule, bool single) {
  Rig rig({rule, single ? asp() : bsp()});
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  std::vector<Reference> references(count, {.single = single});
  std::vector<std::vector<float>> gradients(workers, std::vector<float>(count));
  for (std::uint32_t step = 1; step <= 30; ++step) {
    std::vector<Contribution> parts;
    for (std::uint32_t rank = 0; rank < workers; ++rank) {
      for (float& value : gradients[rank]) value = normal(random);
      if (!single || rank == step % 3) parts.push_back({Rank{rank}, gradients[rank].data(), 1, rank + 1U});
    }
    ASSERT_TRUE(rig.updater.apply(0, parts, {workers}));
    for (std::size_t at = 0; at < count; ++at) {
      const bool sums = single || std::holds_alternative<Add>(rule);
      double g = 0;
      for (const auto& part : parts) g += part.gradient[at] * (sums ? 1 : static_cast<double>(part.samples) / 10);
      Reference& reference = references[at];
      reference.t = step;
      reference.worker = step % 3;
      std::visit([&](const auto& settings) { reference.step(settings, g); }, rule);
      ASSERT_NEAR(rig.store.weights(0)[at], reference.w, 1e-5 * (1 + std::abs(reference.w))) << step << " " << at;
    }
  }
}

TEST(Rules, MatchTheReferenceOnEveryInstructionSet) {
  const std::vector<Rule> rules{Add{},
                                Mean{},
                                Sgd{.lr = 0.1F},
                                Sgd{.lr = 0.1F, .momentum = 0.9F, .weight_decay = 0.05F},
                                Sgd{.lr = 0.1F, .momentum = 0.8F, .nesterov = true},
                                Adam{.lr = 0.1F},
                                Adam{.lr = 0.1F, .beta1 = 0.7, .beta2 = 0.9, .eps = 0.01F, .weight_decay = 0.3F},
                                AdamW{.lr = 0.1F, .weight_decay = 0.3F},
                                AdaGrad{.lr = 0.1F},
                                AdaGrad{0.1F, 0.2F, 0.3F, 0.4F, 0.01F}};
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (std::size_t i = 0; i < rules.size(); ++i) {
      SCOPED_TRACE(testing::Message() << "rule " << i << " on " << kernels::vector_target());
      expect_reference(rules[i], false);
      expect_reference(rules[i], true);
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Rules, AnUpdateThatWouldOverflowChangesNothing) {
  Rig rig({Add{}, asp()});
  const std::vector<float> huge(count, 2e38F);
  EXPECT_TRUE(rig.push(huge));
  EXPECT_FALSE(rig.push(huge));
  EXPECT_EQ(rig.store.weights(0)[count - 1], 2e38F);
}

TEST(Rules, WeightsThatGrowByThemselvesStopShortOfInfinity) {
  Rig rig({Sgd{.lr = 100, .momentum = 0.5F, .weight_decay = 100}, bsp()});
  int steps = 0;
  while (steps < 100 && rig.push(std::vector<float>(count, 1))) ++steps;
  EXPECT_LT(steps, 100);
  EXPECT_TRUE(std::isfinite(kernels::peak({rig.store.weights(0), count})));
}

TEST(Rules, ANegativeSquareCannotBeLoaded) {
  const TableSpec spec{"t", {{"w", {count}}}, {Adam{}, bsp()}, 4096};
  DensePartition partition(spec, Layout(spec, 1), std::make_shared<ChunkStore>(1, 4096, 0));
  const std::vector<float> negative(count, -1);
  partition.install(DenseBlock{"t", "w", "exp_avg", 0, {}, negative});
  EXPECT_THROW(partition.install(DenseBlock{"t", "w", "exp_avg_sq", 0, {}, negative}), Error);
}

TEST(Peak, FindsNanAndInfinityAtEveryPlace) {
  for (std::size_t at = 0; at < count; ++at) {
    std::vector<float> values(count, -2);
    EXPECT_EQ(kernels::peak(values), 2);
    values[at] = -std::numeric_limits<float>::infinity();
    EXPECT_TRUE(std::isinf(kernels::peak(values)));
    values[at] = -std::numeric_limits<float>::quiet_NaN();
    EXPECT_TRUE(std::isnan(kernels::peak(values)));
  }
}

TEST(ChunkStore, AnUpdateLeavesAPinnedVersionAlone) {
  Rig rig({Add{}, asp()});
  for (int version = 0; version < 5; ++version) {
    const auto pinned = rig.store.pin(0);
    ASSERT_TRUE(rig.push(std::vector<float>(count, 1)));
    EXPECT_EQ(rig.store.floats(pinned)[7], static_cast<float>(version));
    EXPECT_EQ(rig.store.weights(0)[7], static_cast<float>(version + 1));
    rig.store.unpin(pinned);
  }
}

TEST(Schedules, FollowTheirFormulas) {
  const Schedule cosine{.kind = Schedule::Kind::cosine, .warmup_samples = 100, .total_samples = 500};
  EXPECT_DOUBLE_EQ(rate_factor(cosine, 0, 10), 0.1);
  EXPECT_DOUBLE_EQ(rate_factor(cosine, 100, 10), 1);
  EXPECT_DOUBLE_EQ(rate_factor(cosine, 200, 10), (1 + std::numbers::sqrt2 / 2) / 2);
  EXPECT_DOUBLE_EQ(rate_factor(cosine, 900, 10), 0);
  const Schedule step{.kind = Schedule::Kind::step, .step_samples = 100, .gamma = 0.5};
  EXPECT_DOUBLE_EQ(rate_factor(step, 99, 10), 1);
  EXPECT_DOUBLE_EQ(rate_factor(step, 200, 10), 0.25);
  EXPECT_DOUBLE_EQ(rate_factor({}, 12345, 10), 1);
}

}  // namespace
}  // namespace paceline

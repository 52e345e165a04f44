// Whole jobs in which the workers push in a scripted order, against plain references in double precision.

#include <cmath>

#include "tests/runtime/simulation.hpp"
#include "tests/runtime/toy_model.hpp"
#include "tests/support/expect_error.hpp"

namespace paceline::test {
namespace {

using Vector = std::vector<double>;

constexpr std::uint32_t pushers = 3;
constexpr std::size_t floats = 37;
constexpr double lr = 0.3;
constexpr std::array<std::uint32_t, 16> script{0, 1, 2, 0, 0, 0, 1, 0, 2, 2, 1, 0, 1, 1, 2, 0};

std::vector<float> run_script(Rule rule, const Consistency& consistency) {
  Simulation world(1);
  std::vector<float> result;
  const auto work = [&](Worker& worker) -> awaitable<void> {
    const std::vector<float> initial(floats, 0.5F);
    const std::vector<TensorSpec> tensors{{"w", {floats}, initial}};
    const Table table = co_await worker.dense("t", tensors, rule, consistency);
    for (std::size_t turn = 0; turn < script.size(); ++turn) {
      if (script[turn] != worker.rank()) continue;
      co_await world.sleep(2s + 1s * static_cast<int>(turn) - world.elapsed());
      for (std::size_t at = 0; at < floats; ++at)
        table.gradient(0)[at] = toy_gradient(table.weights(0)[at], 0, turn, at);
      co_await table.push_pull(1 + worker.rank());
    }
    co_await worker.cut();
    result.assign(table.weights(0).begin(), table.weights(0).end());
  };
  EXPECT_THAT(world.run(job_of(pushers), work), testing::IsEmpty());
  return result;
}

struct PlainJob {
  struct Reader {
    Vector weights = Vector(floats, 0.5);
    std::size_t updates = 0;
    std::size_t newest_clock = 0;
    std::size_t clock = 0;
  };

  // `step` changes the weights, and returns whether that is an update.
  void run(const std::function<bool(std::uint32_t rank, const Vector& g)>& step) {
    for (std::size_t turn = 0; turn < script.size(); ++turn) {
      Reader& reader = readers.at(script[turn]);
      Vector g(floats);
      for (std::size_t at = 0; at < floats; ++at)
        g[at] = toy_gradient(static_cast<float>(reader.weights[at]), 0, turn, at);
      updates += step(script[turn], g) ? 1 : 0;
      newest_clock = std::max(newest_clock, reader.clock + 1);
      reader = {w, updates, newest_clock, reader.clock + 1};
    }
  }

  bool descend(double rate, const Vector& g) {
    for (std::size_t at = 0; at < floats; ++at) w[at] -= rate * g[at];
    return true;
  }

  void expect(const Consistency& consistency, float momentum = 0) const {
    const auto got = run_script(Sgd{.lr = lr, .momentum = momentum}, consistency);
    EXPECT_THAT(Vector(got.begin(), got.end()), testing::Pointwise(testing::DoubleNear(2e-6), w));
  }

  Vector w = Vector(floats, 0.5);
  std::array<Reader, pushers> readers;
  std::size_t updates = 0;
  std::size_t newest_clock = 0;
};

Consistency corrected(Correction correction, std::optional<float> strength = {}) {
  Consistency consistency = asp();
  consistency.correction = correction;
  consistency.correction_strength = strength;
  return consistency;
}

TEST(Corrections, NoneSharesOneMomentumAndDanaLooksAheadWithEachWorkers) {
  for (const bool is_dana : {false, true}) {
    PlainJob ours;
    std::vector<Vector> buffers(pushers, Vector(floats));
    ours.run([&](std::uint32_t rank, Vector g) {
      Vector& v = buffers[is_dana ? rank : 0];
      for (std::size_t at = 0; at < floats; ++at) {
        v[at] = 0.5 * v[at] + g[at];
        g[at] = is_dana ? g[at] + 0.5 * v[at] : v[at];
      }
      return ours.descend(lr / pushers, g);
    });
    ours.expect(corrected(is_dana ? Correction::dana : Correction::none), 0.5F);
    if (is_dana) ours.expect(asp(), 0.5F);
  }
}

TEST(Corrections, DanaGivesEachWorkerAdamsFirstMomentAndSharesTheSecond) {
  PlainJob ours;
  std::vector<Vector> firsts(pushers, Vector(floats));
  Vector second(floats);
  ours.run([&](std::uint32_t rank, Vector g) {
    const auto earlier = static_cast<double>(ours.updates);
    for (std::size_t at = 0; at < floats; ++at) {
      firsts[rank][at] = 0.75 * firsts[rank][at] + 0.25 * g[at];
      second[at] = 0.9 * second[at] + 0.1 * g[at] * g[at];
      const double ahead = (0.75 * firsts[rank][at] + 0.25 * g[at]) / (1 - std::pow(0.75, earlier / pushers + 2));
      g[at] = ahead / (std::sqrt(second[at] / (1 - std::pow(0.9, earlier + 1))) + 0.125);
    }
    return ours.descend(lr * std::lerp(1.0 / pushers, 1 / std::sqrt(pushers), earlier / pushers / 100), g);
  });
  Consistency unpredicted = asp();
  unpredicted.look_ahead = 0;
  const auto got = run_script(Adam{.lr = lr, .beta1 = 0.75, .beta2 = 0.9, .eps = 0.125F}, unpredicted);
  EXPECT_THAT(Vector(got.begin(), got.end()), testing::Pointwise(testing::DoubleNear(2e-6), ours.w));
}

TEST(Corrections, ScaledDividesTheRateByTheUpdatesSinceTheRead) {
  PlainJob ours;
  ours.run([&](std::uint32_t rank, const Vector& g) {
    return ours.descend(lr / std::max(1.0, static_cast<double>(ours.updates - ours.readers.at(rank).updates)), g);
  });
  ours.expect(corrected(Correction::scaled));
}

TEST(Corrections, DuttasCapsTheRateByHowFarTheWeightsHaveMoved) {
  PlainJob ours;
  int capped = 0;
  ours.run([&](std::uint32_t rank, const Vector& g) {
    double distance = 0;
    for (std::size_t at = 0; at < floats; ++at) distance += std::pow(ours.w[at] - ours.readers.at(rank).weights[at], 2);
    capped += distance > 0.005 ? 1 : 0;
    return ours.descend(std::min(0.005 * lr / pushers / distance, lr / pushers), g);
  });
  EXPECT_GT(capped, 5);
  ours.expect(corrected(Correction::dutta));
}

TEST(Corrections, DynSgdAppliesTheMeanOfEachVersionsUpdates) {
  PlainJob ours;
  std::map<std::size_t, std::vector<Vector>> by_version;
  ours.run([&](std::uint32_t rank, const Vector& g) {
    by_version[ours.readers.at(rank).newest_clock].push_back(g);
    ours.w.assign(floats, 0.5);
    for (const auto& [version, all] : by_version) {
      for (const Vector& one : all) ours.descend(lr / static_cast<double>(all.size()), one);
    }
    return true;
  });
  EXPECT_LT(by_version.size(), script.size() - 5);
  ours.expect(corrected(Correction::dynsgd));
}

TEST(Corrections, DcAsgdAddsTheFirstOrderTerm) {
  PlainJob ours;
  ours.run([&](std::uint32_t rank, Vector g) {
    for (std::size_t at = 0; at < floats; ++at)
      g[at] += 2 * g[at] * g[at] * (ours.w[at] - ours.readers.at(rank).weights[at]);
    return ours.descend(lr / pushers, g);
  });
  ours.expect(corrected(Correction::dc_asgd, 2));
}

TEST(Quorums, StepOnTheMeanBySamplesAndApplyWhatIsLeftAtACut) {
  for (const bool drops : {false, true}) {
    PlainJob ours;
    Vector sum(floats);
    double samples = 0;
    double pushes = 0;
    const auto apply = [&] {
      const double rate = lr * (drops ? 1 : std::min(1.0, pushes / pushers)) / std::exchange(samples, 0);
      pushes = 0;
      return ours.descend(rate, std::exchange(sum, Vector(floats)));
    };
    ours.run([&](std::uint32_t rank, const Vector& g) {
      if (drops && ours.readers.at(rank).updates < ours.updates) return false;
      for (std::size_t at = 0; at < floats; ++at) sum[at] += (1 + rank) * g[at];
      samples += 1 + rank;
      return ++pushes == (drops ? 2 : 5) && apply();
    });
    if (pushes > 0) apply();
    ours.expect(mode_preset(drops ? "k-batch-sync" : "k-batch-async", {.quorum = drops ? 2U : 5U}));
  }
}

TEST(Corrections, ThatMakeNoSenseAreRefusedWithTheReason) {
  const auto refusal = [](Rule rule, Consistency consistency, Correction correction) {
    consistency.correction = correction;
    return error_of([&] { validate(Plan{rule, consistency}); });
  };
  EXPECT_THAT(refusal(AdaGrad{}, asp(), Correction::dana), HasSubstr("needs a rule with momentum"));
  EXPECT_THAT(refusal(Sgd{}, asp(), Correction::dana), HasSubstr("needs a rule with momentum"));
  EXPECT_THAT(refusal(AdamW{}, asp(), Correction::dynsgd), HasSubstr("needs SGD"));
  EXPECT_THAT(refusal(Sgd{}, bsp(), Correction::dutta), HasSubstr("no push is stale"));
  EXPECT_THAT(refusal(Sgd{}, mode_preset("k-async", {.staleness = 0}), Correction::scaled),
              HasSubstr("a quorum applies their mean"));
  EXPECT_THAT(refusal(Add{}, asp(), Correction::dc_asgd), HasSubstr("the rule Add"));
  EXPECT_EQ(refusal(Adam{}, ssp(2), Correction::dc_asgd), "(no error)");
}

}  // namespace
}  // namespace paceline::test

#include "runtime/consistency/cluster_model.hpp"

#include <random>

#include <gtest/gtest.h>

namespace paceline::test {
namespace {

constexpr std::uint32_t all_workers = 16;

double harmonic(std::uint32_t count) {
  double sum = 0;
  for (; count > 0; --count) sum += 1.0 / count;
  return sum;
}

// With exponential steps of 1 s on average.
double seconds_an_update(const Consistency& consistency, bool cancels_late) {
  const auto draw = [random = std::mt19937_64(1)](Rank, Clock) mutable {
    return std::exponential_distribution()(random);
  };
  const auto result = forecast(
      {.workers = all_workers, .clocks = 10000, .cancels_late = cancels_late, .step_seconds = draw}, consistency);
  return result.seconds / static_cast<double>(result.updates);
}

TEST(ClusterModel, MatchesTheClosedFormsOfTheQuorums) {
  const auto expect = [](std::string_view mode, std::uint32_t quorum, double formula) {
    const double ratio = seconds_an_update(mode_preset(mode, {.quorum = quorum}), true) / formula;
    std::printf("%s, K = %u: %.4f of the formula\n", std::string(mode).c_str(), quorum, ratio);
    EXPECT_NEAR(ratio, 1, 0.02);
  };
  expect("bsp", all_workers, harmonic(all_workers));
  expect("asp", 1, 1.0 / all_workers);
  for (const std::uint32_t quorum : {4, 12}) {
    expect("k-sync", quorum, harmonic(all_workers) - harmonic(all_workers - quorum));
    expect("k-batch-sync", quorum, static_cast<double>(quorum) / all_workers);
    expect("k-batch-async", quorum, static_cast<double>(quorum) / all_workers);
  }
}

TEST(ClusterModel, FinishingALateStepCostsTime) {
  const auto k_sync = mode_preset("k-sync", {.quorum = 12});
  EXPECT_GT(seconds_an_update(k_sync, false), 1.1 * seconds_an_update(k_sync, true));
}

TEST(ClusterModel, ARoundTakesWhatItsBusiestLinkCarries) {
  const auto round_seconds = [](const Consistency& consistency, std::uint32_t shards) {
    const ClusterModel cluster{all_workers, shards, 8e6, 1e6, 0, 10, false, [](Rank, Clock) { return 1.0; }};
    return forecast(cluster, consistency).seconds / 10;
  };
  EXPECT_NEAR(round_seconds(bsp(), 1), 1 + 8 * 16, 1e-6);
  EXPECT_NEAR(round_seconds(bsp(), 4), 1 + 8 * 4, 1e-6);
  EXPECT_NEAR(round_seconds(bsp(), 32), 1 + 8, 1e-6);
  EXPECT_NEAR(round_seconds(allreduce(), 0), 1 + 2 * 8 * 15.0 / 16, 1e-6);
}

TEST(ClusterModel, ABoundOfThreeHidesAStragglerThatRotatesAmongFour) {
  const auto step = [](Rank rank, Clock clock) { return clock.value % 4 == rank.value ? 9.0 : 1.0; };
  const ClusterModel cluster{.workers = 4, .clocks = 1000, .step_seconds = step};
  const auto in_rounds = forecast(cluster, bsp());
  EXPECT_DOUBLE_EQ(in_rounds.seconds, 9000);
  EXPECT_DOUBLE_EQ(in_rounds.wait_seconds, 2 * in_rounds.compute_seconds);
  const auto stale = forecast(cluster, ssp(3));
  EXPECT_NEAR(stale.seconds, 3000, 10);
  EXPECT_EQ(stale.staleness_max, 3U);
}

}  // namespace
}  // namespace paceline::test

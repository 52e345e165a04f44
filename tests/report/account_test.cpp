#include "report/account.hpp"

#include "tests/support/expect_error.hpp"

namespace paceline::test {
namespace {

using namespace std::chrono_literals;

// Logs in which a step ends `exchange` after the last push that its bound makes it wait for.
struct MadeRun {
  MadeRun(std::uint32_t workers, std::optional<std::uint32_t> bound, Microseconds start = 0us) : logs(workers) {
    for (std::uint32_t rank = 0; rank < workers; ++rank) {
      logs[rank] = {
          .role = "worker", .rank = rank, .host = "node" + std::to_string(rank), .begin = start, .end = start};
      logs[rank].plans = {{!bound        ? "asp"
                           : bound == 0U ? "bsp"
                                         : "ssp",
                           bound.has_value(), bound, "none", "tcp", true}};
    }
  }

  void step(const std::vector<Microseconds>& computes, Microseconds exchange) {
    const auto clock = logs[0].pauses.size();
    for (RoleLog& log : logs) {
      log.pauses.push_back({.begin = log.end + computes[log.rank], .compute = computes[log.rank], .clock = clock});
    }
    for (RoleLog& log : logs) {
      const auto bound = log.plans[0].bound;
      auto released = log.pauses.back().begin;
      for (const RoleLog& other : logs) {
        if (bound && clock >= *bound) released = std::max(released, other.pauses[clock - *bound].begin);
      }
      log.end = log.pauses.back().end = released + exchange;
    }
  }

  [[nodiscard]] Account account() const { return account_of(History(logs), "run"); }

  std::vector<RoleLog> logs;
};

TEST(Account, SplitsAPauseAtTheLastPushThatItNeeded) {
  MadeRun run(3, 0);
  for (int clock = 0; clock < 10; ++clock) run.step({10ms, 50ms, 20ms}, 3ms);
  const Account account = run.account();
  EXPECT_EQ(account.length, 530ms);
  for (const auto& [rank, worker] : account.workers) EXPECT_EQ(worker.time.communication, 30ms);
  EXPECT_EQ(account.workers.at(Rank{0}).time.waiting, 400ms);
  EXPECT_EQ(account.workers.at(Rank{1}).time.compute, 500ms);
  EXPECT_EQ(account.workers.at(Rank{1}).held_others, 700ms);
  EXPECT_EQ(account.workers.at(Rank{2}).held_others, 0ms);
  const Finding finding = verdict_on(account);
  EXPECT_EQ(finding.headline, "Worker 1 held the others back.");
  EXPECT_THAT(finding.evidence,
              HasSubstr("66% of their time. A step's compute took 50 ms on node1, against their 15 ms"));
}

TEST(Account, APushIsWaitedForThoughItsWorkerLoggedItOnlyAfterTheAnswers) {
  for (const auto bound : {0U, 1U}) {
    MadeRun run(3, bound);
    for (int clock = 0; clock < 10; ++clock) run.step({50ms, 1ms, 1ms}, 100us);
    for (auto& pause : run.logs[0].pauses) {
      pause.compute += 200us;
      pause.end = pause.begin += 200us;
    }
    EXPECT_LE(run.account().time.communication, 1ms);
    EXPECT_EQ(verdict_on(run.account()).headline, "Worker 0 held the others back.");
  }
}

TEST(Account, APushThatTheBoundDoesNotNeedIsNotWaitedFor) {
  for (const auto bound : {std::optional(3U), std::optional<std::uint32_t>()}) {
    MadeRun run(2, bound);
    for (int clock = 0; clock < 20; ++clock) run.step({10ms, clock == 0 ? 14ms : 10ms}, 10ms);
    EXPECT_EQ(run.account().time.waiting, 0ms);
    const Finding finding = verdict_on(run.account());
    EXPECT_EQ(finding.headline, "Communication held this run back.");
    EXPECT_THAT(finding.advice, HasSubstr("bf16"));
  }
}

TEST(Account, StragglersThatTakeTurnsCallForABoundWhichThenHelps) {
  const auto verdict_under = [](std::uint32_t bound) {
    MadeRun run(4, bound);
    for (std::size_t clock = 0; clock < 40; ++clock) {
      std::vector<Microseconds> computes(4, 10ms);
      computes[clock % 4] = 60ms;
      run.step(computes, 1ms);
    }
    return verdict_on(run.account());
  };
  EXPECT_EQ(verdict_under(0).headline, "The workers took turns at being the slowest.");
  EXPECT_THAT(verdict_under(0).advice, HasSubstr("ssp"));
  EXPECT_EQ(verdict_under(3).headline, "Nothing held this run back.");
}

TEST(Account, AScriptsCollectivesAreBlamedIfTheyAreFrequentAndNobodyDrifts) {
  const auto headline = [](const char* per_step, std::uint32_t lag) {
    MadeRun run(2, std::nullopt);
    for (int clock = 0; clock < 20; ++clock) run.step({10ms, 10ms}, 1ms);
    for (auto& pause : run.logs[0].pauses) pause.staleness = lag;
    run.logs[0].facts = {{"collectives per step", per_step}};
    return verdict_on(run.account()).headline;
  };
  EXPECT_EQ(headline("1", 1), "The script's own collectives kept the workers in lockstep.");
  EXPECT_EQ(headline("1", 5), "Nothing held this run back.");
  EXPECT_EQ(headline("0.01", 1), "Nothing held this run back.");
  EXPECT_EQ(headline("some", 1), "Nothing held this run back.");
}

TEST(Account, WarnsOfPushesThatAreFarStalerThanInTheStudies) {
  const auto incidents = [](std::uint32_t workers, std::optional<std::uint32_t> bound, Microseconds slowest) {
    MadeRun run(workers, bound);
    std::vector<Microseconds> computes(workers, 10ms);
    for (std::uint32_t rank = 0; rank < workers; ++rank) computes[rank] += 7us * rank;
    computes.back() = slowest;
    for (int clock = 0; clock < 200; ++clock) run.step(computes, 0us);
    for (RoleLog& log : run.logs) {
      for (auto& pause : log.pauses) std::tie(pause.samples, pause.staleness) = std::pair(1U, 0U);
    }
    return verdict_on(run.account()).incidents;
  };
  EXPECT_THAT(incidents(16, std::nullopt, 20ms), testing::IsEmpty());
  EXPECT_THAT(incidents(64, 0, 11ms), testing::IsEmpty());
  EXPECT_THAT(incidents(64, std::nullopt, 11ms), testing::ElementsAre(HasSubstr("Pushes of 64 workers came up to")));
  EXPECT_THAT(incidents(2, std::nullopt, 605ms), testing::ElementsAre(HasSubstr("of worker 1 came up to 60 updates")));
}

TEST(Account, AFrozenWorkerIsWaitedForUntilItIsEvicted) {
  MadeRun run(2, 0);
  run.step({10ms, 10ms}, 1ms);
  RoleLog& survivor = run.logs[0];
  survivor.pauses.push_back({.begin = 21ms, .end = 10'022ms, .compute = 10ms, .clock = 1});
  survivor.marks = {{10'021ms, "silent", Rank{1}}, {10'021ms, "silent again", Rank{1}}};
  survivor.end = 10'022ms;
  const Account account = run.account();
  EXPECT_EQ(account.awaiting_evictions, 10s);
  EXPECT_EQ(account.marks.size(), 1U);
  EXPECT_THAT(verdict_on(account).headline, HasSubstr("until a lost worker was evicted"));
  EXPECT_THAT(verdict_on(account).incidents, testing::ElementsAre("It lost worker 1."));
}

TEST(Account, TheClockStandsStillUntilAResumption) {
  MadeRun run(2, 0, 1h);
  MadeRun resumed(2, std::nullopt, 30h);
  run.step({10ms, 10ms}, 1ms);
  resumed.step({10ms, 10ms}, 1ms);
  run.logs.insert(run.logs.end(), resumed.logs.begin(), resumed.logs.end());
  const Account account = run.account();
  EXPECT_EQ(account.length, 22ms);
  EXPECT_EQ(account.workers.at(Rank{1}).pushes, 2U);
  ASSERT_EQ(account.marks.size(), 2U);
  EXPECT_EQ(account.marks[0].text, "resumed");
  EXPECT_EQ(account.marks[1].text, "switch to asp");
  EXPECT_EQ(account.marks[1].at, 11ms);
}

TEST(Account, TwoSlowWorkersAreBothNamed) {
  MadeRun run(8, 0);
  for (std::size_t clock = 0; clock < 10; ++clock) {
    std::vector<Microseconds> computes(8, 10ms);
    computes[2] = computes[5] = 50ms;
    computes[clock % 2 == 0 ? 2 : 5] += 1ms;
    run.step(computes, 1ms);
  }
  EXPECT_EQ(verdict_on(run.account()).headline, "Workers 2, 5 held the others back.");
}

TEST(Account, WaitingAtCutsIsNotMendedByAnotherMode) {
  MadeRun run(2, std::nullopt);
  run.step({10ms, 10ms}, 1ms);
  run.logs[0].pauses.push_back({.begin = 500ms, .end = 501ms, .kind = RoleLog::Pause::Kind::cut});
  run.logs[1].pauses.push_back({.begin = 11ms, .end = 501ms, .kind = RoleLog::Pause::Kind::cut});
  run.logs[0].end = run.logs[1].end = 501ms;
  run.step({10ms, 10ms}, 1ms);
  EXPECT_EQ(verdict_on(run.account()).headline, "Worker 0 held the others back.");
  EXPECT_THAT(verdict_on(run.account()).advice, HasSubstr("Meet less often"));
}

TEST(Account, MissingLogsAndAFailureComeBeforeAnyBlame) {
  MadeRun run(2, 0);
  run.step({10ms, 50ms}, 1ms);
  run.logs[0].most_workers = 3;
  EXPECT_EQ(verdict_on(run.account()).headline, "Some workers left no event log here.");
  run.logs[1].failure = {51ms, "lost shard 0"};
  EXPECT_EQ(verdict_on(run.account()).evidence, "lost shard 0");
  run.logs.push_back(MadeRun(1, 0, 1h).logs[0]);
  EXPECT_NE(verdict_on(run.account()).headline, "The run failed.");
}

TEST(Account, AFrozenShardIsNamedUnlessTheWholeJobWasSuspended) {
  MadeRun run(2, 0);
  for (int clock = 0; clock < 10; ++clock) run.step({100ms, 100ms}, clock == 5 ? 3s : 0s);
  run.logs.push_back({.role = "shard", .rank = 1, .end = 4s, .stalls = {{600ms, 3600ms}}});
  EXPECT_EQ(verdict_on(run.account()).headline, "Shard 1 held the workers back.");
  EXPECT_THAT(verdict_on(run.account()).incidents, testing::Contains(HasSubstr("Shard 1 was frozen for 3")));
  run.logs.push_back({.role = "coordinator", .end = 4s, .stalls = {{610ms, 3590ms}}});
  EXPECT_THAT(verdict_on(run.account()).incidents, testing::IsEmpty());
}

TEST(Account, ARunWithNoStepSaysSo) {
  EXPECT_EQ(verdict_on(MadeRun(2, 0).account()).headline, "No step was recorded.");
}

}  // namespace
}  // namespace paceline::test

// Workers play against several chunks' schedulers at once, each push and read at a moment of its own.

#include <algorithm>
#include <random>
#include <set>

#include <gmock/gmock.h>

#include "runtime/consistency/scheduler.hpp"

namespace paceline::test {
namespace {

using Action = Ruling::Action;

// Decides at random, and lets nobody read.
class Whim final : public Policy {
  Decision on_push(const Push& /*push*/) override { return {static_cast<Action>(random_() % 3)}; }
  [[nodiscard]] bool may_read(const Read& /*read*/) const override { return false; }

  std::mt19937 random_{1};
};

class Game {
 public:
  struct Totals {
    int dropped = 0;
    int late_kept = 0;
    int repeats = 0;  // Of one worker in an update.
    int stretched = 0;
    int held_within_stretch = 0;
  };

  Game(std::string_view mode, unsigned seed, Totals& totals) : random_(seed), totals_(totals), players_(1 + draw(6)) {
    const auto workers = static_cast<std::uint32_t>(players_.size());
    rules_ = mode == "plugin" ? asp() : mode_preset(mode, {draw(3), 1 + draw(4), 1 + draw(workers)});
    std::vector<Rank> members(workers);
    for (std::uint32_t rank = 0; rank < workers; ++rank) members[rank] = Rank{rank};
    for (auto count = 1 + draw(4); count > 0; --count) {
      chunks_.push_back({Scheduler(rules_, workers, mode == "plugin" ? std::make_unique<Whim>() : nullptr)});
      chunks_.back().scheduler.restart(members, {});
      chunks_.back().slots.resize(workers);
    }
    for (Player& player : players_) player.eagerness = 1 + draw(8);
  }

  void play() {
    for (int turn = 0; turn < 600 && present() > 0; ++turn, now_ += 1) {
      const auto first = draw(players_.size());
      if (draw(8) >= players_[first].eagerness) continue;
      if (draw(200) == 0) kill(first);
      bool moved = present() == 0;
      for (std::size_t next = 0; next < players_.size() && !moved; ++next)
        moved = move((first + next) % players_.size());
      ASSERT_TRUE(moved) << "all wait";
    }
    for (std::uint32_t rank = 0; rank < players_.size(); ++rank) kill(rank);
    for (const Chunk& chunk : chunks_) EXPECT_THAT(chunk.gathered, testing::IsEmpty()) << "pushes were left over";
  }

 private:
  struct Player {
    std::uint32_t eagerness = 0;
    bool is_gone = false;
    std::size_t pushed = 0;
    std::size_t answered = 0;
    Version lowest_read = 0;
  };
  struct Slot {
    bool asks = false;
    std::uint64_t clock = 0;
    Version read = 0;
  };
  struct Chunk {
    Scheduler scheduler;
    std::vector<Slot> slots;
    std::vector<std::uint32_t> gathered;
    Version updates = 0;
  };

  std::uint32_t draw(std::size_t choices) { return static_cast<std::uint32_t>(random_() % choices); }
  [[nodiscard]] std::size_t present() const { return std::ranges::count(players_, false, &Player::is_gone); }

  void kill(std::uint32_t rank) {
    players_[rank].is_gone = true;
    for (Chunk& chunk : chunks_) {
      chunk.scheduler.on_rest(Rank{rank});
      settle(chunk);
    }
  }

  bool move(std::uint32_t rank) {
    Player& player = players_[rank];
    if (player.is_gone) return false;
    const bool may_push = player.pushed < chunks_.size();
    const auto first = draw(chunks_.size());
    for (std::size_t next = 0; next < chunks_.size() && (!may_push || draw(2) == 0); ++next) {
      if (read(chunks_[(first + next) % chunks_.size()], rank)) return true;
    }
    if (!may_push) return false;
    Chunk& chunk = chunks_[player.pushed++];
    chunk.slots[rank].asks = true;
    chunk.scheduler.on_push(Rank{rank}, player.lowest_read, now_);
    settle(chunk);
    return true;
  }

  bool read(Chunk& chunk, std::uint32_t rank) {
    Slot& slot = chunk.slots[rank];
    if (!slot.asks) return false;
    std::uint64_t lead = 0;
    for (std::size_t other = 0; other < players_.size(); ++other) {
      if (!players_[other].is_gone) lead = std::max(lead, slot.clock - std::min(slot.clock, chunk.slots[other].clock));
    }
    const auto bound = rules_.staleness.value_or(1000000);
    if (chunk.scheduler.judge_read(Rank{rank}) == Verdict::hold) {
      EXPECT_FALSE(rules_.quorum && !rules_.quorum->distinct) << "a batch quorum held a worker";
      totals_.held_within_stretch += lead > bound && lead <= bound + rules_.stretch ? 1 : 0;
      return false;
    }
    EXPECT_LE(lead, bound + rules_.stretch);
    EXPECT_EQ(chunk.scheduler.on_read(Rank{rank}), lead);
    totals_.stretched += lead > bound ? 1 : 0;
    EXPECT_FALSE(rules_.quorum && rules_.quorum->distinct && chunks_.size() == 1 && slot.read == chunk.updates)
        << "a worker was sent on with the weights that it had";
    slot = {false, slot.clock, chunk.updates};
    settle(chunk);
    if (Player& player = players_[rank]; ++player.answered == chunks_.size()) {
      player.pushed = player.answered = 0;
      player.lowest_read = slot.read;
      for (const Chunk& other : chunks_) player.lowest_read = std::min(player.lowest_read, other.slots[rank].read);
    }
    return true;
  }

  void settle(Chunk& chunk) {
    while (const auto ruling = chunk.scheduler.take_ruling()) {
      for (const Rank worker : ruling->pushes) take(chunk, worker.value, *ruling);
      if (ruling->action != Action::apply) continue;
      check_update(std::exchange(chunk.gathered, {}), *ruling);
      ++chunk.updates;
    }
  }

  void take(Chunk& chunk, std::uint32_t rank, const Ruling& ruling) {
    Slot& slot = chunk.slots[rank];
    ++slot.clock;
    if (!rules_.in_rounds) {
      EXPECT_EQ(ruling.staleness, chunk.updates - slot.read);
    }
    const bool is_dropped = ruling.action == Action::drop;
    if (rules_.quorum) {
      EXPECT_EQ(is_dropped, rules_.quorum->drops_late && players_[rank].lowest_read < chunk.updates);
    }
    totals_.dropped += is_dropped ? 1 : 0;
    if (is_dropped) return;
    totals_.late_kept += slot.read < chunk.updates ? 1 : 0;
    chunk.gathered.push_back(rank);
  }

  void check_update(const std::vector<std::uint32_t>& pushes, const Ruling& ruling) {
    EXPECT_EQ(ruling.count, pushes.size());
    const auto different = std::set(pushes.begin(), pushes.end()).size();
    totals_.repeats += different < pushes.size() ? 1 : 0;
    if (!rules_.quorum || present() == 0) return;
    const std::size_t wanted = rules_.quorum->pushes;
    EXPECT_LE(rules_.quorum->distinct ? different : pushes.size(), wanted);
    EXPECT_GE(rules_.quorum->distinct ? different : pushes.size(),
              rules_.quorum->distinct ? std::min(wanted, present()) : wanted);
  }

  std::mt19937 random_;
  Totals& totals_;
  std::vector<Player> players_;
  Consistency rules_;
  std::vector<Chunk> chunks_;
  double now_ = 0;
};

Game::Totals play(std::string_view mode) {
  Game::Totals totals;
  for (unsigned seed = 0; seed < (PACELINE_SANITIZED ? 40 : 1000) && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << mode << ", seed " << seed);
    Game(mode, seed, totals).play();
  }
  return totals;
}

TEST(Modes, EachQuorumKeepsItsRuleAndNeverDeadlocks) {
  for (const std::string_view mode : {"k-sync", "k-batch-sync", "k-async", "k-batch-async"}) {
    const auto totals = play(mode);
    EXPECT_EQ(totals.dropped > 0, mode.ends_with("-sync")) << mode;
    EXPECT_EQ(totals.late_kept > 0, mode.ends_with("async")) << mode;
    EXPECT_EQ(totals.repeats > 0, mode != "k-sync") << mode;
  }
}

TEST(Modes, DynamicSspSometimesStretchesButNeverBeyondItsLimit) {
  const auto totals = play("dssp");
  EXPECT_GT(totals.stretched, 0);
  EXPECT_GT(totals.held_within_stretch, 0);
}

TEST(Modes, TheOthersDropNothingAndKeepTheirBounds) {
  for (const std::string_view mode : {"bsp", "ssp", "asp"}) EXPECT_EQ(play(mode).dropped, 0);
}

TEST(Modes, NoPluginCanDeadlockAJob) { EXPECT_GT(play("plugin").dropped, 0); }

// Worker 1 pushes at 0 and 10 s, and is next due at 20. Worker 0 pushes every 3 s, and passes its bound at 11.
TEST(Modes, DynamicSspRunsOnUntilTheSlowestIsDue) {
  Scheduler scheduler(mode_preset("dssp", {.staleness = 1, .stretch = 5}), 2);
  scheduler.restart(std::array{Rank{0}, Rank{1}}, {});
  const auto step = [&](std::uint32_t rank, double seconds) {
    scheduler.on_push(Rank{rank}, 0, seconds);
    EXPECT_TRUE(scheduler.take_ruling());
    if (scheduler.judge_read(Rank{rank}) == Verdict::hold) return false;
    return scheduler.on_read(Rank{rank}), true;
  };
  for (const auto& [rank, seconds] : {std::pair{1U, 0}, {0, 2}, {0, 5}, {1, 10}, {0, 8}, {0, 11}, {0, 14}, {0, 17}}) {
    ASSERT_TRUE(step(rank, seconds)) << seconds;
  }
  EXPECT_FALSE(step(0, 20));
}

}  // namespace
}  // namespace paceline::test

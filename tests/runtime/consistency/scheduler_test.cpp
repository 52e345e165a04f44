#include "runtime/consistency/scheduler.hpp"

#include <algorithm>

#include <gmock/gmock.h>

#include "tests/support/property.hpp"

namespace paceline::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

Scheduler started(const Consistency& consistency, std::uint32_t workers) {
  Scheduler scheduler(consistency, workers);
  std::vector<Rank> members(workers);
  for (std::uint32_t rank = 0; rank < workers; ++rank) members[rank] = Rank{rank};
  scheduler.restart(members, Clock{0});
  return scheduler;
}

std::span<const Rank> take_update(Scheduler& scheduler) { return scheduler.take_ruling().value_or(Ruling{}).pushes; }

TEST(Scheduler, ARoundWaitsForAllAndComesInRankOrder) {
  auto scheduler = started(bsp(), 3);
  scheduler.on_push(Rank{2});
  scheduler.on_push(Rank{0});
  EXPECT_THAT(take_update(scheduler), IsEmpty());
  EXPECT_EQ(scheduler.judge_read(Rank{0}), Verdict::hold);
  scheduler.on_rest(Rank{1});
  EXPECT_THAT(take_update(scheduler), ElementsAre(Rank{0}, Rank{2}));
  EXPECT_EQ(scheduler.judge_read(Rank{0}), Verdict::answer);
}

TEST(Scheduler, AspHoldsNothing) {
  auto scheduler = started(asp(), 2);
  for (std::uint64_t clock = 1; clock < 100; ++clock) {
    scheduler.on_push(Rank{0});
    ASSERT_THAT(take_update(scheduler), ElementsAre(Rank{0}));
    ASSERT_EQ(scheduler.judge_read(Rank{0}), Verdict::answer);
    ASSERT_EQ(scheduler.on_read(Rank{0}), clock);
  }
}

// Plays workers against a scheduler, keeping its own account of what the chunk holds.
struct Players {
  struct Player {
    bool pushing = false;
    bool reading = false;
    bool left = false;
    std::uint64_t applied = 0;
    std::uint64_t last_read = 0;
  };

  // Returns whether the worker could do anything.
  bool move(std::uint32_t rank, unsigned choice) {
    Player& player = players[rank];
    if (player.left || player.pushing) return false;
    if (player.reading) return read(rank);
    player.left = choice == 0;
    player.pushing = choice > 3;
    player.reading = choice > 0 && choice < 24;
    if (player.left) scheduler.on_rest(Rank{rank});
    if (player.pushing) scheduler.on_push(Rank{rank});
    return true;
  }

  bool read(std::uint32_t rank) {
    Player& reader = players[rank];
    const auto verdict = scheduler.judge_read(Rank{rank});
    const auto clock = reader.applied;
    const bool lacks =
        std::ranges::any_of(players, [&](auto& other) { return !other.left && other.applied + bound < clock; });
    RC_ASSERT((verdict == Verdict::hold) == lacks);
    if (verdict == Verdict::hold) return false;
    reader.reading = false;
    if (verdict == Verdict::keep) {
      RC_ASSERT(reader.last_read == clock);
      return true;
    }
    for (const Player& other : players) RC_ASSERT(other.applied <= clock + bound);
    RC_ASSERT(scheduler.on_read(Rank{rank}) <= bound);
    reader.last_read = clock;
    return true;
  }

  void apply_all() {
    for (auto update = take_update(scheduler); !update.empty(); update = take_update(scheduler)) {
      for (const Rank rank : update) {
        RC_ASSERT(std::exchange(players[rank.value].pushing, false));
        ++players[rank.value].applied;
      }
    }
  }

  std::uint32_t bound;
  Scheduler scheduler;
  std::vector<Player> players;
};

TEST(Scheduler, KeepsBothEdgesOfTheBoundAndNeverDeadlocks) {
  expect_property(
      [] {
        const auto workers = *rc::gen::inRange(1U, 6U);
        const auto bound = *rc::gen::inRange(0U, 4U);
        const bool in_rounds = bound == 0 && *rc::gen::arbitrary<bool>();
        Players game{bound, started(in_rounds ? bsp() : ssp(bound), workers), std::vector<Players::Player>(workers)};
        for (const unsigned move :
             *rc::gen::scale(4, rc::gen::container<std::vector<unsigned>>(rc::gen::inRange(0U, 320U)))) {
          bool moved = false;
          for (std::uint32_t next = 0; next < workers && !moved; ++next)
            moved = game.move((move / 32 + next) % workers, move % 32);
          RC_ASSERT(moved || std::ranges::all_of(game.players, &Players::Player::left));
          game.apply_all();
        }
      },
      1000);
}

}  // namespace
}  // namespace paceline::test

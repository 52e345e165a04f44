// Guarantee 4 for sparse tables, through the cache. Element w of a row counts worker w's updates to it.

#include "tests/runtime/simulation.hpp"
#include "tests/runtime/toy_model.hpp"
#include "tests/support/expect_error.hpp"

namespace paceline::test {
namespace {

class RowAudit {
 public:
  struct Seen {
    std::uint64_t cached = 0;
    std::uint64_t fetched = 0;
    std::uint64_t prefetched = 0;
    std::uint64_t at_the_bound = 0;
  };

  explicit RowAudit(std::uint64_t seed) : world_(seed) {
    if (draw(5) > 0) bound_ = static_cast<std::uint32_t>(draw(4));
    takes_gradients_ = draw(3) == 0;
  }

  void run(Seen& seen) {
    const Options options = job_of(3, 1 + static_cast<std::uint32_t>(draw(3)), 1 + static_cast<std::uint32_t>(draw(3)));
    Options late = options;
    late.rank = Options::next_rank;
    if (draw(2) == 0) world_.add_guest(late, "late", world_.random_duration(300ms) + 100ms);
    loses_shard_ = options.shards > 1 && draw(3) == 0;
    auto errors = world_.run(options, [&](Worker& worker) { return work(worker, seen); });
    if (loses_shard_) errors.erase("shard 0");
    ASSERT_THAT(errors, testing::Each(testing::Key(testing::AnyOf("worker 2", "late"))));
    for (const Read& read : reads_) {
      for (std::uint32_t writer = 0; writer < most_workers; ++writer) {
        check(read, writer, errors.contains(fmt::format("worker {}", writer)), seen);
      }
    }
  }

 private:
  static constexpr std::uint32_t most_workers = 4;
  static constexpr std::size_t width = 200;  // So that a batch takes several pieces.
  static constexpr RowKey key_count = 16;

  struct Read {
    std::uint32_t reader = 0;
    RowKey key = 0;
    std::int64_t clock = 0;
    std::optional<std::uint32_t> most_lag;
    std::size_t own_updates = 0;
    std::vector<float> row;
  };

  std::uint64_t draw(std::uint64_t below) { return world_.random() % below; }

  std::vector<RowKey> some_keys() {
    std::vector<RowKey> keys(draw(12));
    for (RowKey& key : keys) key = draw(key_count);
    return keys;
  }

  awaitable<void> work(Worker& worker, Seen& seen) {
    Consistency consistency = bound_ ? ssp(*bound_) : asp();
    consistency.push_scale = 1;
    const Rule rule = takes_gradients_ ? Rule(Sgd{.lr = 1}) : Rule(Add{});
    const RowSpec rows{.width = width, .cache_bytes = std::array{0U, 3000U, 7000U, 1U << 20}[draw(4)]};
    const auto table = co_await worker.sparse("t", rows, rule, consistency);
    if (worker.rank() == 2 && !loses_shard_ && draw(3) == 0) {
      world_.schedule("", world_.random_duration(200ms), [this] { world_.kill("worker 2"); });
    }
    if (worker.rank() == 0 && loses_shard_) {
      world_.schedule("", world_.random_duration(100ms), [this] { world_.kill("shard 0"); });
    }
    const auto pace = std::array{1ms, 5ms, 30ms}[draw(3)];
    for (const auto end = 10 + draw(15); table.clocks() < end;) {
      for (auto turns = draw(4); turns > 0; --turns) {
        co_await world_.sleep(world_.random_duration(pace));
        if (draw(3) == 0) table.prefetch(some_keys(), draw(3) == 0 ? ForClock::current : ForClock::next);
        if (draw(2) == 0) co_await world_.sleep(world_.random_duration(pace));
        co_await read(table, worker.rank());
        increment(table, worker.rank());
      }
      if (draw(3) == 0) table.prefetch(some_keys());
      if (draw(40) == 0) worker.call_cut();
      const ClockResult result = co_await table.clock();
      seen.cached += result.rows_cached;
      seen.fetched += result.rows_fetched;
      seen.prefetched += result.rows_prefetched;
      if (result.cut_due) co_await worker.cut();
    }
  }

  awaitable<void> read(SparseTable<float> table, std::uint32_t rank) {
    const auto keys = some_keys();
    std::optional<std::uint32_t> tighter;
    if (draw(4) == 0) tighter = static_cast<std::uint32_t>(draw(5));
    std::vector<float> rows(keys.size() * width);
    co_await table.read_rows(keys, rows, tighter);
    const auto clock = static_cast<std::int64_t>(table.clocks());
    for (std::size_t at = 0; at < keys.size(); ++at) {
      const auto row = std::span(rows).subspan(at * width, most_workers);
      reads_.push_back({rank,
                        keys[at],
                        clock,
                        bound_ && tighter ? std::min(bound_, tighter) : std::max(bound_, tighter),
                        stamped_until(rank, keys[at], takes_gradients_ ? clock - 1 : clock),
                        {row.begin(), row.end()}});
    }
  }

  void increment(const SparseTable<float>& table, std::uint32_t rank) {
    for (const RowKey key : some_keys()) {
      table.inc(key, rank, takes_gradients_ ? -1 : 1);
      stamps_[rank][key].push_back(static_cast<std::int64_t>(table.clocks()));
    }
    last_stamp_[rank] = static_cast<std::int64_t>(table.clocks());
  }

  [[nodiscard]] std::size_t stamped_until(std::uint32_t writer, RowKey key, std::int64_t last) const {
    return std::ranges::count_if(stamps_[writer][key], [&](std::int64_t stamp) { return stamp <= last; });
  }

  // The last push of a worker that died may be lost.
  void check(const Read& read, std::uint32_t writer, bool died, Seen& seen) const {
    const auto held = static_cast<std::size_t>(read.row[writer]);
    const auto where = [&] { return fmt::format("worker {} at clock {}, of {}", read.reader, read.clock, writer); };
    if (writer == read.reader) return [&] { ASSERT_EQ(held, read.own_updates) << where(); }();
    if (bound_) {
      ASSERT_LE(held, stamped_until(writer, read.key, read.clock + *bound_ - 1)) << where();
    }
    if (!read.most_lag) return;
    const auto edge = read.clock - *read.most_lag - 1;
    ASSERT_GE(held, stamped_until(writer, read.key, died ? std::min(edge, last_stamp_[writer] - 1) : edge)) << where();
    if (!died && held < stamped_until(writer, read.key, edge + 1)) ++seen.at_the_bound;
  }

  Simulation world_;
  std::optional<std::uint32_t> bound_;
  bool takes_gradients_ = false;
  bool loses_shard_ = false;
  std::array<std::array<std::vector<std::int64_t>, key_count>, most_workers> stamps_;
  std::array<std::int64_t, most_workers> last_stamp_{};
  std::vector<Read> reads_;
};

TEST(SparseBound, HoldsThroughTheCacheItsEvictionsPrefetchesCutsDeathsAndJoins) {
  RowAudit::Seen seen;
  for (std::uint64_t seed = 0; seed < (PACELINE_SANITIZED ? 12 : 200) && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    RowAudit(seed).run(seen);
  }
  EXPECT_GT(std::min({seen.cached, seen.fetched, seen.prefetched, seen.at_the_bound}), 100U);
}

// Anything sent to a frozen shard would take virtual time to be answered.
TEST(SparseBound, AReadThatTheCacheCanServeSendsNothing) {
  Simulation world(0);
  const auto errors = world.run(job_of(1), [&](Worker& worker) -> awaitable<void> {
    const RowSpec room_for_two{.width = 250, .cache_bytes = 2500};
    const auto table = co_await worker.sparse("t", room_for_two, Add{}, ssp(2));
    const auto waits = [&](RowKey key, std::optional<std::uint32_t> staleness = {}) -> awaitable<bool> {
      world.freeze("shard 0", 1s);
      const auto start = world.elapsed();
      co_await table.read_row(key, staleness);
      co_return world.elapsed() > start;
    };
    std::vector<bool> waited;
    for (int clock = 0; clock < 7; ++clock) {
      waited.push_back(co_await waits(7));
      const ClockResult result = co_await table.clock();
      EXPECT_EQ(result.messages, waited.back() ? 2U : 1U);
    }
    EXPECT_THAT(waited, testing::ElementsAre(true, false, false, true, false, false, true));
    waited.clear();
    waited.push_back(co_await waits(7, 1));
    waited.push_back(co_await waits(7, 0));
    for (const RowKey key : std::array<RowKey, 5>{8, 7, 9, 7, 8}) waited.push_back(co_await waits(key));
    EXPECT_THAT(waited, testing::ElementsAre(false, true, true, false, true, false, true));
  });
  EXPECT_THAT(errors, testing::IsEmpty());
}

}  // namespace
}  // namespace paceline::test

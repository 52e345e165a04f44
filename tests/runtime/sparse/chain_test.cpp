// Incremental checkpoints.

#include <fstream>

#include <paceline/checkpoint.hpp>

#include "runtime/checkpoint/file.hpp"
#include "runtime/wire/archive.hpp"
#include "tests/runtime/simulation.hpp"
#include "tests/runtime/sparse/clicks.hpp"
#include "tests/runtime/toy_model.hpp"
#include "tests/support/expect_error.hpp"
#include "tests/support/scratch.hpp"
#include "tests/support/seeds.hpp"

namespace paceline::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class Chains : public testing::Test {
 protected:
  [[nodiscard]] std::size_t links() const { return contents_of(folder).chain.earlier.size() + 1; }
  [[nodiscard]] std::size_t files() const {
    return static_cast<std::size_t>(std::distance(std::filesystem::directory_iterator(folder), {}));
  }

  // Worker 0 saves, while the others take the same cut's snapshot.
  awaitable<void> save_and_compare(Worker& worker) {
    if (worker.rank() > 0) {
      at_cut = co_await worker.snapshot();
      co_await worker.cut();
      co_return;
    }
    Pin pin = co_await worker.pin();
    co_await pin.save_incremental(folder);
    co_await worker.cut();
    EXPECT_TRUE(wire::bytes_of(read_checkpoint(folder)) == wire::bytes_of(at_cut));
    lengths.push_back(links());
  }

  // 3,000 rows, so that increments are small beside them.
  static awaitable<SparseTable<float>> declare_large(Worker& worker) {
    const auto table = co_await worker.sparse("large", RowSpec{8}, AdaGrad{}, bsp());
    for (RowKey key = 0; key < 3000; ++key) table.inc(key << 20, 0, 1);
    co_await table.clock();
    co_return table;
  }

  Scratch scratch;
  std::filesystem::path folder = scratch.path() / "saved";
  Snapshot at_cut;
  std::vector<std::size_t> lengths;
};

TEST_F(Chains, EveryLinkRestoresTheBitsOfAFullSaveWithRowsDroppedAndAdmittedAgain) {
  const RowSpec spec{.width = 2, .admit_after = 2, .expire_after = 6};
  for_each_seed(PACELINE_SANITIZED ? 2 : 8, [&](std::uint64_t seed) {
    lengths.clear();
    Simulation world(seed);
    const Consistency consistency = std::array{bsp(), ssp(2), asp()}[seed % 3];
    const std::vector<TensorSpec> tensors{{"w", {5}}};
    auto errors = world.run(job_of(2, 3), [&](Worker& worker) -> awaitable<void> {
      const Table dense = co_await worker.dense("dense", tensors, Adam{}, bsp());
      const auto large = co_await declare_large(worker);
      const auto table = co_await worker.sparse("t", spec, Adam{}, consistency);
      for (int save = 0; save < 10; ++save) {
        std::ranges::fill(dense.gradient(0), 1);
        co_await dense.push_pull(1);
        co_await push_clicks(large, 8, worker.rank(), save % 2);
        if (save == 4 && worker.rank() == 0) world.kill("shard 1");
        co_await push_clicks(table, 2, worker.rank(),
                             save % 4 + (consistency.staleness ? 0 : static_cast<int>(worker.rank())));
        co_await save_and_compare(worker);
      }
    });
    EXPECT_THAT(errors, ElementsAre(testing::Key("shard 1")));
    EXPECT_THAT(std::span(lengths).first(4), ElementsAre(1, 2, 3, 4));

    errors = Simulation(seed).run(job_of(1, 2), [&](Worker& worker) -> awaitable<void> {
      co_await worker.dense("dense", tensors, Adam{}, bsp());
      co_await worker.sparse("large", RowSpec{8}, AdaGrad{}, bsp());
      co_await worker.sparse("t", spec, Adam{}, consistency);
      co_await worker.resume(folder);
      const Snapshot resumed = co_await worker.snapshot();
      EXPECT_TRUE(resumed.sparse_tables == at_cut.sparse_tables);
      EXPECT_TRUE(wire::bytes_of(resumed.tables) == wire::bytes_of(at_cut.tables));
    });
    EXPECT_THAT(errors, IsEmpty());
  });
}

TEST_F(Chains, AnIncrementHasOnlyTheChangedRowsAndTheChainIsFoldedWhenLongOrLarge) {
  const auto errors = Simulation(0).run(job_of(2), [&](Worker& worker) -> awaitable<void> {
    const auto table = co_await declare_large(worker);
    for (int save = 0; save < 22; ++save) {
      for (RowKey key = 0; key < (save > 18 ? 2000 : 30); ++key) table.inc(key << 20, 1, 1);
      co_await table.clock();
      co_await save_and_compare(worker);
      if (worker.rank() > 0) continue;
      EXPECT_EQ(files(), links() + 1);
      if (save != 1) continue;
      const Contents contents = contents_of(folder);
      EXPECT_LT(file_size(folder / contents.parts.at(0).name),
                file_size(folder / contents.chain.earlier.at(0).parts.at(0).name) / 80);
    }
  });
  EXPECT_THAT(errors, IsEmpty());
  EXPECT_THAT(std::span(lengths).subspan(15), ElementsAre(16, 17, 1, 2, 3, 4, 1));
}

TEST_F(Chains, ASaveIsFullAfterALoadOrOnceALinkIsGone) {
  const auto errors = Simulation(0).run(job_of(2, 2), [&](Worker& worker) -> awaitable<void> {
    const auto table = co_await declare_large(worker);
    for (int save = 0; save < 6; ++save) {
      if (save == 2) {
        Snapshot other = co_await worker.snapshot();
        other.sparse_tables.at("large") = {
            .width = 8, .keys = {1}, .floats = std::vector<float>(8, 2), .clock = table.clocks()};
        co_await worker.load(other);
      }
      if (save == 4 && worker.rank() == 0) std::filesystem::remove(folder / contents_of(folder).parts.at(0).name);
      co_await push_clicks(table, 8, worker.rank(), 2);
      co_await save_and_compare(worker);
    }
  });
  EXPECT_THAT(errors, IsEmpty());
  EXPECT_THAT(lengths, ElementsAre(1, 2, 1, 2, 1, 2));
}

TEST_F(Chains, ASaveFailsIfAnotherHasRemovedItsLinksMeanwhile) {
  CheckpointDraft draft(folder, true);
  draft.keep({"part.0123456789abcdef.shard-0"});
  EXPECT_THAT(error_of([&] { draft.commit(); }), HasSubstr("its link part.0123456789abcdef.shard-0 was removed"));
  EXPECT_FALSE(exists(folder / "index.ckpt"));
}

// Key 1 is only in the first link and has expired, 2 is in the first and the last, 3 in the second, and 4 is counted.
TEST_F(Chains, TheStoredChainOpensWholeAndAMissingOrDamagedLinkIsNamed) {
  std::filesystem::copy(in_source("tests/samples/chain-v4"), folder);
  const Snapshot snapshot = read_checkpoint(folder);
  EXPECT_THAT(snapshot.tables.at("dense").tensors.at("w").weights, ElementsAre(3, 3));
  const SparseState wanted{.width = 1,
                           .keys = {2, 3},
                           .floats = {2, 1},
                           .clock = 6,
                           .samples = 6,
                           .ages = {0, 2},
                           .counts = {{4}, {1}, {0}}};
  EXPECT_TRUE(snapshot.sparse_tables.at("t") == wanted);

  Contents contents = contents_of(folder);
  contents.chain.earlier.push_back({contents.parts});
  ASSERT_EQ(contents.chain.earlier.size(), 3U);
  const auto verdict = [&] { return error_of([&] { return read_checkpoint(folder); }); };
  for (std::size_t link = 0; link < 3; ++link) {
    const auto name = contents.chain.earlier[link].parts.at(0).name;
    const auto whole = read_file(folder / name);
    std::filesystem::remove(folder / name);
    EXPECT_THAT(verdict(), AllOf(HasSubstr(fmt::format("link {} of the 3", link + 1)), HasSubstr(name)));
    for (std::size_t at = 0; at < whole.size(); ++at) {
      auto changed = whole;
      changed[at] ^= 0x40;
      std::ofstream(folder / name) << changed;
      ASSERT_THAT(verdict(), HasSubstr(name + " is damaged")) << at;
    }
    std::ofstream(folder / name) << whole;
  }
}

}  // namespace
}  // namespace paceline::test

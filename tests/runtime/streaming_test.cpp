// Checkpoints that stream from a pin while training goes on, as one file and as a folder of parts.

#include <fstream>

#include <paceline/checkpoint.hpp>

#include "runtime/client/worker_role.hpp"
#include "runtime/partition/row_store.hpp"
#include "runtime/wire/archive.hpp"
#include "tests/runtime/simulation.hpp"
#include "tests/runtime/toy_model.hpp"
#include "tests/support/expect_error.hpp"
#include "tests/support/scratch.hpp"

namespace paceline::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::IsEmpty;

// A dense table and a sparse one, whose rows are changed, and added to, in every step.
struct SavedModel {
  static awaitable<SavedModel> declare(Worker& worker, Consistency consistency) {
    const Table table = co_await worker.dense("t", toy_tensors, Adam{.lr = 0.01F}, consistency);
    const auto rows = co_await worker.sparse("r", RowSpec{3, {.spread = 1}}, Adam{.lr = 0.01F}, bsp());
    co_return SavedModel{table, rows};
  }

  [[nodiscard]] awaitable<void> train(std::uint32_t rank, int steps) const {
    for (int step = 0; step < steps; ++step) {
      co_await train_toy(table, rank, 1);
      for (const RowKey key : {RowKey{rank}, 100 + table.clock()}) rows.inc(key, 1, 0.5F);
      co_await rows.clock();
    }
  }

  Table table;
  SparseTable<float> rows;
};

Consistency compressed_bsp() {
  Consistency consistency = bsp();
  consistency.compression = {Codec::top_k, 0.1};
  return consistency;
}

awaitable<std::string> failure_of_saving(Pin pin, fs::path path, bool sharded) {
  try {
    co_await pin.save(path, sharded);
    co_return "";
  } catch (const Error& error) {
    co_return error.what();
  }
}

std::size_t files_in(const fs::path& folder) {
  return static_cast<std::size_t>(std::distance(fs::directory_iterator(folder), {}));
}

TEST(Streaming, SavesThePinnedVersionAndResumesOnOtherShardsToTheSameBits) {
  std::uint64_t seed = 0;
  for (const Consistency& consistency : {bsp(), allreduce(), compressed_bsp()}) {
    for (const bool sharded : {false, true}) {
      SCOPED_TRACE(++seed);
      const Scratch scratch;
      const auto path = scratch.path() / "saved";
      Options options = job_of(3, 2);
      Snapshot pinned;
      std::array<Snapshot, 2> ends;
      Simulation first(seed);
      auto errors = first.run(options, [&](Worker& worker) -> awaitable<void> {
        const auto model = co_await SavedModel::declare(worker, consistency);
        co_await model.train(worker.rank(), 4);
        if (worker.rank() != 1) {
          pinned = co_await worker.snapshot("other");
          co_await model.train(worker.rank(), 4);
          ends[0] = co_await worker.snapshot();
          co_return;  // It may own a part, and must then wait.
        }
        Pin pin = co_await worker.pin("saver");
        co_await model.train(worker.rank(), 4);
        co_await worker.cut();
        co_await first.sleep(1s);
        co_await pin.save(path, sharded);
      });
      EXPECT_THAT(errors, IsEmpty());
      EXPECT_TRUE(wire::bytes_of(read_checkpoint(path)) == wire::bytes_of(pinned));
      if (sharded) {
        EXPECT_EQ(files_in(path), consistency.on_ring || consistency.compression.codec != Codec::none ? 6U : 3U);
      }

      options.shards = 3;
      errors = Simulation(seed).run(options, [&](Worker& worker) -> awaitable<void> {
        const auto model = co_await SavedModel::declare(worker, consistency);
        co_await model.train(worker.rank(), 7);  // To be overwritten.
        auto cut = worker.rank() == 2 ? worker.resume(path) : worker.cut();
        const auto texts = co_await std::move(cut);
        EXPECT_EQ(texts.at(1), worker.rank() == 2 ? "saver" : "");
        co_await model.train(worker.rank(), 4);
        ends[1] = co_await worker.snapshot();
      });
      EXPECT_THAT(errors, IsEmpty());
      EXPECT_TRUE(wire::bytes_of(ends[0]) == wire::bytes_of(ends[1]));
    }
  }
}

TEST(Streaming, AnOwnerThatDoesNotSeeTheFolderSendsItsPart) {
  const Scratch scratch;
  Simulation(0).run(job_of(1, 2), [&](Worker& worker) -> awaitable<void> {
    const auto model = co_await SavedModel::declare(worker, bsp());
    co_await model.train(0, 2);
    const Snapshot expected = co_await worker.snapshot();
    const auto pinned = co_await WorkerRole::of(worker)->pin({});
    co_await pinned->write(scratch.path() / "index.ckpt", "/elsewhere/.index.ckpt.0123456789abcdef.part");
    EXPECT_TRUE(wire::bytes_of(read_checkpoint(scratch.path())) == wire::bytes_of(expected));
  });
  EXPECT_EQ(files_in(scratch.path()), 1U);
}

TEST(Streaming, ALossAtAnyMomentLeavesTheOldCheckpointOrTheNew) {
  std::map<std::uint64_t, int> clocks;
  for (std::uint64_t seed = 0; seed < (PACELINE_SANITIZED ? 12 : 60); ++seed) {
    SCOPED_TRACE(seed);
    const Scratch scratch;
    const auto path = scratch.path() / "saved";
    Simulation world(seed);
    std::string failure = "it never ended";
    world.run(job_of(3, 2), [&](Worker& worker) -> awaitable<void> {
      const auto model = co_await SavedModel::declare(worker, allreduce());
      for (int save = 0; save < 2; ++save) {
        co_await model.train(worker.rank(), 1);
        if (worker.rank() > 0) co_await worker.cut();
        if (worker.rank() > 0) continue;
        Pin pin = co_await worker.pin();
        if (save == 1)
          world.schedule("", world.random_duration(6ms), [&] { world.kill(seed % 4 < 2 ? "worker 2" : "shard 1"); });
        failure = co_await failure_of_saving(std::move(pin), path, seed % 2 == 0);
      }
    });
    const auto clock = read_checkpoint(path).tables.at("t").clock;
    EXPECT_EQ(clock, failure.empty() ? 2U : 1U) << failure;
    EXPECT_EQ(files_in(scratch.path()), 1U);
    if (seed % 2 == 0) {
      EXPECT_EQ(files_in(path), 6U);
    }
    ++clocks[clock];
  }
  EXPECT_EQ(clocks.size(), 2U);
}

// The coordinator waits a moment before it acts on a shard's report, and the pin falls into that.
TEST(Streaming, AWorkerThatOneShardHasJustLostIsSavedWholeOrNotAtAll) {
  const Scratch scratch;
  Simulation world(0);
  Options options = job_of(2, 2);
  options.replicas = 1;
  world.run(options, [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", toy_tensors, Adam{}, asp());
    co_await train_toy(table, worker.rank(), 2);
    co_await worker.cut();
    if (worker.rank() == 1) {
      const auto role = WorkerRole::of(worker);
      role->shards()[1]->link().fail(Error("cut"));
      co_await world.sleep(50ms);
      // By itself it would wait for that shard, and be evicted first.
      for (int view = 0; view < 2; ++view) {
        const Arrival arrival{.epoch = role->view().epoch, .clocks = role->view().clocks};
        co_await role->group().barrier(arrival, 1h, {});
      }
      co_await worker.ended();
    }
    Pin pin = co_await worker.pin();
    co_await pin.save(scratch.path() / "saved");
  });
  const auto slots = read_checkpoint(scratch.path() / "saved").tables.at("t").tensors.at("b").slots;
  EXPECT_THAT(slots.at("exp_avg/1"), testing::Each(testing::Ne(0)));
}

TEST(Streaming, ASaveAfterLeavingThrows) {
  const Scratch scratch;
  std::string failure;
  Simulation(0).run(job_of(1), [&](Worker& worker) -> awaitable<void> {
    co_await worker.dense("t", toy_tensors, Add{}, bsp());
    Pin pin = co_await worker.pin();
    co_await worker.leave();
    failure = co_await failure_of_saving(std::move(pin), scratch.path() / "saved", false);
  });
  EXPECT_THAT(failure, HasSubstr("has left its job"));
  EXPECT_EQ(files_in(scratch.path()), 0U);
}

TEST(Streaming, ARingKeepsItsRulesStateWheneverANewcomerDies) {
  for (std::uint64_t seed = 0; seed < (PACELINE_SANITIZED ? 5 : 60); ++seed) {
    SCOPED_TRACE(seed);
    Simulation world(seed);
    Options late = job_of(2);
    late.rank = Options::next_rank;
    world.add_guest(late, "late", 500ms);
    world.run(job_of(2), [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Sgd{.momentum = 0.5F}, allreduce());
      if (worker.rank() == 2) co_await worker.ended();
      fill_gradient(table, 4);
      co_await table.push_pull(1);
      co_await world.sleep(1s - world.elapsed());
      bool is_restored = false;  // A ring that loses a member after that loses the state too.
      const std::function<void()> watch = [&, role = WorkerRole::of(worker)] {
        is_restored |= role->view().task == Task::read && role->view().members.size() == 3;
        if (world.elapsed() < 1100ms) world.schedule("", 5us, watch);
      };
      if (worker.rank() == 0) watch();
      if (worker.rank() == 0) world.schedule("", 5ms + world.random_duration(40ms), [&] { world.kill("late"); });
      co_await worker.cut();
      co_await world.sleep(1s);
      const Snapshot snapshot = co_await worker.snapshot();
      if (worker.rank() > 0 || is_restored) co_return;
      EXPECT_THAT(snapshot.tables.at("t").tensors.at("b").slots.at("momentum_buffer"), testing::Each(4.0F));
    });
  }
}

TEST(Streaming, AFirstSaveThatWasCutShortIsNoCheckpoint) {
  const Scratch scratch;
  const CheckpointDraft draft(scratch.path() / "saved", true);
  std::ofstream(CheckpointDraft::part_beside(draft.file(), "shard-0")) << "half";
  EXPECT_EQ(find_checkpoint(scratch.path() / "saved"), std::nullopt);
  EXPECT_THAT(error_of([&] { return read_checkpoint(scratch.path() / "saved"); }), HasSubstr("cannot read"));
  CheckpointDraft(scratch.path() / "saved", true).commit();
  EXPECT_EQ(files_in(scratch.path() / "saved"), 3U) << "another job's save must keep its parts";
}

TEST(Streaming, TheStoredFolderOpensWholeAndEveryDamageIsFound) {
  const Scratch scratch;
  fs::copy(in_source("tests/samples/sharded-v3"), scratch.path());
  const Snapshot snapshot = read_checkpoint(scratch.path());
  const TensorState& tensor = snapshot.tables.at("t").tensors.at("w");
  EXPECT_THAT(tensor.weights, ElementsAre(0.5F, -4));
  EXPECT_THAT(tensor.slots.at("momentum_buffer"), ElementsAre(1, 2));
  EXPECT_THAT(
      (std::vector<std::uint64_t>{tensor.steps, snapshot.tables.at("t").clock, snapshot.tables.at("t").samples}),
      ElementsAre(1, 1, 5));
  EXPECT_THAT(snapshot.sparse_tables.at("counts").keys, ElementsAre(7, 9));
  EXPECT_THAT(snapshot.sparse_tables.at("counts").integers, ElementsAre(-3, 4));

  const auto verdict = [&] { return error_of([&] { return read_checkpoint(scratch.path()); }); };
  for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(scratch.path()), {})) {
    const auto whole = read_file(file);
    for (std::size_t at = 0; at < whole.size(); ++at) {
      auto changed = whole;
      changed[at] ^= 0x40;
      for (const auto& bytes : {changed, whole.substr(0, at)}) {
        std::ofstream(file) << bytes;
        ASSERT_THAT(verdict(), HasSubstr(file.filename().string() + " is damaged")) << at;
      }
    }
    fs::remove(file);
    EXPECT_THAT(verdict(), HasSubstr("cannot read"));
    std::ofstream(file) << whole;
  }
}

TEST(Streaming, UpdatesThatOutrunAnExportAreABacklogUntilItCatchesUp) {
  RowBudget budget{.limit_bytes = std::uint64_t{1} << 30};
  const auto store =
      std::make_shared<RowStore>(TableSpec{.plan = {Add{}}, .rows = RowShape{.width = 65536}}, 0, budget);
  const auto set_rows = [&](float value) {
    for (RowKey key = 0; key < 140; ++key) store->install(RowBlock{"", {65536, {key}, std::vector(65536, value)}});
  };
  set_rows(1);
  Partition::Export exported(store);
  exported.is_being_read = true;
  ASSERT_TRUE(exported.next());
  EXPECT_FALSE(store->has_backlog());
  set_rows(2);
  EXPECT_TRUE(store->has_backlog());
  int rows = 1;
  for (; const auto block = exported.next(); ++rows) EXPECT_EQ(std::get<RowBlock>(*block).rows.floats.back(), 1);
  EXPECT_EQ(rows, 140);
  EXPECT_FALSE(store->has_backlog());
}

}  // namespace
}  // namespace paceline::test

#include <xxhash.h>

#include <paceline/checkpoint.hpp>

#include "tests/support/expect_error.hpp"
#include "tests/support/scratch.hpp"

namespace paceline::test {
namespace {

using testing::ElementsAre;

constexpr const char* stored_sample = "tests/samples/snapshot-v1.ckpt";
constexpr const char* sparse_sample = "tests/samples/snapshot-v2.ckpt";
constexpr const char* sample_with_ages = "tests/samples/snapshot-v4.ckpt";

Snapshot sample() {
  TableState table{.clock = 9, .samples = 5'000'000'000};
  table.tensors["w"] = {{2, 1}, {1.5F, -2}, {{"exp_avg", {0.25F, 0}}}, 7};
  table.tensors["empty"] = {{0}};
  return {{{"t", table}}, {"a", ""}};
}

TEST(Checkpoint, TheSampleOfVersion1OpensWholeAndIsWrittenAsVersion4) {
  const Snapshot snapshot = read_checkpoint(in_source(stored_sample));
  const TableState& table = snapshot.tables.at("t");
  EXPECT_THAT(snapshot.workers, ElementsAre("a", ""));
  EXPECT_EQ(std::pair(table.clock, table.samples), std::pair(std::uint64_t{9}, std::uint64_t{5'000'000'000}));
  EXPECT_THAT(table.tensors.at("w").shape, ElementsAre(2, 1));
  EXPECT_THAT(table.tensors.at("w").weights, ElementsAre(1.5F, -2));
  EXPECT_THAT(table.tensors.at("w").slots.at("exp_avg"), ElementsAre(0.25F, 0));
  EXPECT_EQ(table.tensors.at("w").steps, 7U);

  const Scratch scratch;
  write_checkpoint(scratch.path() / "file", sample());
  write_checkpoint(scratch.path() / "again", snapshot);
  EXPECT_TRUE(read_file(scratch.path() / "file") == read_file(scratch.path() / "again"));
  EXPECT_EQ(read_file(scratch.path() / "file").substr(0, 9), "PACECKPT\4");
}

TEST(Checkpoint, TheStoredSampleWithSparseTablesOpensWhole) {
  const Snapshot snapshot = read_checkpoint(in_source(sparse_sample));
  EXPECT_THAT(snapshot.tables.at("t").tensors.at("w").weights, ElementsAre(1.5F, -2));
  EXPECT_THAT(snapshot.sparse_tables.at("counts").integers, ElementsAre(-3));
  const SparseState& rows = snapshot.sparse_tables.at("rows");
  EXPECT_THAT((std::vector{rows.width, rows.clock, rows.samples}), ElementsAre(2, 4, 5));
  EXPECT_THAT(rows.keys, ElementsAre(~std::uint64_t{0}));
  EXPECT_THAT(rows.floats, ElementsAre(0.5F, 1));
  EXPECT_THAT(rows.slots.at("sum"), ElementsAre(2, 3));
  EXPECT_THAT(rows.steps, ElementsAre(6));
}

TEST(Checkpoint, TheStoredSampleWithAgesAndCountsOpensWholeAndIsWhatIsWritten) {
  Snapshot snapshot = read_checkpoint(in_source(sparse_sample));
  snapshot.sparse_tables.at("rows").ages = {3};
  snapshot.sparse_tables.at("rows").counts = {{8}, {2}, {1}};
  EXPECT_TRUE(read_checkpoint(in_source(sample_with_ages)).sparse_tables == snapshot.sparse_tables);

  const Scratch scratch;
  write_checkpoint(scratch.path() / "file", snapshot);
  EXPECT_TRUE(read_file(scratch.path() / "file") == read_file(in_source(sample_with_ages)));
}

TEST(Checkpoint, EveryCutAndEveryChangedByteIsFound) {
  Scratch scratch;
  const auto whole = read_file(in_source(sample_with_ages));
  const auto verdict = [&](const std::string& bytes) {
    return error_of([&] { return read_checkpoint(scratch.write("file", bytes)); });
  };
  for (std::size_t at = 0; at < whole.size(); ++at) {
    ASSERT_THAT(verdict(whole.substr(0, at)), HasSubstr("file is damaged")) << at;
    auto changed = whole;
    changed[at] ^= 0x40;
    ASSERT_THAT(verdict(changed), HasSubstr("file is damaged")) << at;
  }
  EXPECT_THAT(verdict(whole + "x"), HasSubstr("goes on after its end"));
}

TEST(Checkpoint, ALaterFormatIsNotTakenForDamage) {
  Scratch scratch;
  std::string start("PACECKPT\x05\0\0\0", 12);
  const auto hash = ::XXH3_64bits(start.data(), start.size());
  start.append(reinterpret_cast<const char*>(&hash), sizeof hash);
  EXPECT_THAT(error_of([&] { return read_checkpoint(scratch.write("file", start)); }), HasSubstr("it has format 5"));
}

TEST(Checkpoint, AFailedWriteLeavesNothing) {
  const Scratch scratch;
  std::filesystem::create_directories(scratch.path() / "taken/inside");
  EXPECT_THAT(error_of([&] { write_checkpoint(scratch.path() / "taken", sample()); }), HasSubstr("cannot write"));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(scratch.path()), {}), 1);
}

}  // namespace
}  // namespace paceline::test

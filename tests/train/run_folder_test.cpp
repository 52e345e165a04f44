#include "train/run_folder.hpp"

#include <algorithm>

#include <gtest/gtest.h>

#include "tests/support/scratch.hpp"

namespace paceline::test {
namespace {

TEST(RunFolder, AnEvictedChiefThatWakesAddsNoOldLineToTheMetrics) {
  const Scratch scratch;
  const train::RunFolder folder(scratch.path());
  folder.append_metrics({.epoch = 1, .samples = 100});
  folder.rewind_metrics({.epoch = 2, .samples = 200});
  folder.append_metrics({.epoch = 2, .samples = 200});
  folder.append_metrics({.epoch = 3, .samples = 300});
  const auto text = read_file(scratch.path() / "metrics.jsonl");
  EXPECT_EQ(std::ranges::count(text, '\n'), 3);
  folder.append_metrics({.epoch = 2, .samples = 200});
  EXPECT_EQ(read_file(scratch.path() / "metrics.jsonl"), text);
}

}  // namespace
}  // namespace paceline::test

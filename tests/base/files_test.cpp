#include "base/files.hpp"

#include "tests/support/expect_error.hpp"
#include "tests/support/scratch.hpp"

namespace paceline::test {
namespace {

TEST(ReplaceFile, TwoWritersOfOnePathDoNotMix) {
  const Scratch scratch;
  const auto path = scratch.path() / std::string(255, 'a');
  replace_file(path, [&](std::ostream& first) {
    (first << "the first ").flush();
    replace_file(path, [](std::ostream& second) { second << "the second, whole"; });
    EXPECT_EQ(read_file(path), "the second, whole");
    first << "writer";
  });
  EXPECT_EQ(read_file(path), "the first writer");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(scratch.path()), {}), 1);
}

TEST(ReplaceFile, TheDraftOfAKilledWriterIsRemovedAndNothingElse) {
  Scratch scratch;
  const auto abandoned = scratch.write(".model.0123456789abcdef.part", "half");
  const auto users = scratch.write(".model.notes.part", "kept");
  replace_file(scratch.path() / "model", [](std::ostream& file) { file << "whole"; });
  EXPECT_FALSE(std::filesystem::exists(abandoned));
  EXPECT_EQ(read_file(users), "kept");
}

}  // namespace
}  // namespace paceline::test

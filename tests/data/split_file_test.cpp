#include "data/readers/split_file.hpp"

#include "data/strata.hpp"
#include "tests/support/expect_error.hpp"
#include "tests/support/scratch.hpp"

namespace paceline::test {
namespace {

using data::Part;
using testing::ElementsAre;

class SplitFile : public testing::Test {
 protected:
  data::Split read(const std::string& text) { return data::read_split(scratch.write("my.csv", text), train, 6, 0); }
  std::string error_in(const std::string& text) {
    return error_of([&] { return read(text); });
  }

  Scratch scratch;
  data::Samples train{{}, {0, 1, 3, 4, 5}, {0, 0, 1, 1, 1}};  // Row 2 is held out.
  const std::string sample = read_file(in_source("tests/samples/split-v1.csv"));
};

TEST_F(SplitFile, TheStoredSampleOfVersionOneIsReadAndWrittenWhole) {
  const auto split = read(sample);
  EXPECT_THAT(split.parts_for(2), ElementsAre(Part{0, 3, 4}, Part{1, 2, 4}));
  EXPECT_THAT(split.strata.of, ElementsAre(0, 0, 0, 0, 1));
  std::ostringstream file;
  data::write_split(file, split, train, 6);
  EXPECT_EQ(file.str(), sample);
}

TEST_F(SplitFile, AnotherNumberOfWorkersGetsWhatANewSplitWouldGive) {
  data::Strata strata = data::manner_of("distribution-aware");
  strata.of = {0, 0, 0, 0, 1};
  EXPECT_EQ(read(sample).parts_for(3), data::deal(strata, 3, 7));
}

TEST_F(SplitFile, StrataFromElsewhereMayHaveSeveralForms) {
  for (const char* text : {"b\nb\nc\na\na\nb\n", "cluster\n7\n7\n8\n-1\n-1\n7\n", "5,7\n4,2\n3,2\n1,7\n0,7\n",
                           "\xEF\xBB\xBFID;Prediction\r\n5;7\r\n4;2\r\n\r\n3;2,0\r\n2;9\r\n1;7\r\n0;7\r\n"}) {
    EXPECT_THAT(read(text).strata.of, ElementsAre(1, 1, 0, 0, 1)) << text;
  }
  const Scratch spark;
  std::ofstream(spark.path() / "_SUCCESS").flush();
  std::ofstream(spark.path() / "part-00000-a.csv") << "id,prediction\n4,0\n0,1\n1,1\n";
  std::ofstream(spark.path() / "part-00001-a.csv").flush();
  std::ofstream(spark.path() / "part-00002-a.csv") << "id,prediction\n5,1\n3,0\n";
  EXPECT_THAT(data::read_split(spark.path(), train, 6, 0).strata.of, ElementsAre(1, 1, 0, 0, 1));
}

TEST_F(SplitFile, OneThatDoesNotFitIsRefused) {
  EXPECT_THAT(error_in("1\n2\n"), HasSubstr("has 2 strata, but the data has 6"));
  EXPECT_THAT(error_in("sample,stratum\n0,1\n"), HasSubstr("no stratum for sample 1"));
  EXPECT_THAT(error_in("sample,stratum\n0,1\n0,1\n"), HasSubstr("row 3: sample 0 is listed twice"));
  EXPECT_THAT(error_in("sample,stratum\n6,1\n"), HasSubstr("must be from 0 to 5"));
  EXPECT_THAT(error_in("# paceline-split version=2\nsample,stratum,worker\n0,0,0\n"), HasSubstr("upgrade it"));
  train.labels.front() = 1;
  EXPECT_THAT(error_in(sample), HasSubstr("made for other labels"));
}

}  // namespace
}  // namespace paceline::test

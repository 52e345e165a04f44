#include "tests/data/loading.hpp"
#include "tests/support/expect_error.hpp"
#include "tests/support/scratch.hpp"

namespace paceline::test {
namespace {

using testing::ElementsAre;

class TextFile : public testing::Test {
 protected:
  // It is its own test set, so that nothing is held out.
  data::Dataset read(const std::string& text, const data::Wishes& wishes = {}) {
    const auto path = scratch.write(name, text);
    return load({path, path, wishes}, &notes);
  }
  std::string error_in(const std::string& text, const data::Wishes& wishes = {}) {
    return error_of([&] { return read(text, wishes); });
  }
  void expect_clean(const std::string& text, const data::Wishes& wishes = {}) {
    SCOPED_TRACE(text);
    const auto dataset = read(text, wishes);
    EXPECT_THAT(values_of(dataset.train), ElementsAre(1.5, 2, -3, 0, 0.25, 600));
    EXPECT_THAT(dataset.train.labels, ElementsAre(1, 0, 1));
    EXPECT_THAT(dataset.schema.classes, ElementsAre("cat", "dög"));
  }

  Scratch scratch;
  std::string name = "my.csv";
  std::string notes;
};

TEST_F(TextFile, ATableMayBeSavedAsPeopleDo) {
  for (const char* text : {
           "x,y,label\n1.5,2,dög\n-3,0,cat\n0.25,600,dög\n",
           "\xEF\xBB\xBFx;y;Label\r\n1,5;2;dög\r\n-3;0;cat\r\n0,25;600;dög\r\n",
           "x;y;label\r1,5;2;d\xF6g\r-3;0;cat\r0,25;600;d\xF6g",
           "\"x\",\"y\",\"label\"\n\"1,5\",\"2\",\"dög\"\n\"-3\",\"0\",\"cat\"\n\"0,25\",\"6E+02\",\"dög\"\n",
           "Animals of 2024;;\n;;\nx;y;label\n\n1,5;2;dög\n;;\n-3;0;cat\n0,25;600;dög\n;;\n",
           "Animals, all of them\nx,y,label\n1.5,2,dög\n-3,0,cat\n0.25,600,dög\n",
           "sep=;\nx;y;label;\n1,5;2;dög;\n-3;0;cat;\n0,25;600;dög;\n",
           "label\tx\ty\ndög\t1.5\t2\ncat\t-3\t0\ndög\t0.25\t600\n",
           ",x,y,kind\n0, 1.5, 2, dög\n1, -3, 0, cat\n2, .25, 600, dög\n",
           "1.5,2,dög\n-3,0,cat\n0.25,600,dög\n",
       }) {
    expect_clean(text);
  }
  EXPECT_THAT(notes, AllOf(HasSubstr("'Animals of 2024', is taken for a title"),
                           HasSubstr("column 'kind' is taken for the labels"),
                           HasSubstr("column 1 is taken for the rows' numbers")));
}

TEST_F(TextFile, ColumnsMayBeNamedOrNumbered) {
  const std::string text = "x,note,Kind,y\n1.5,\"a\nb\",dög,2\n-3,,cat,0\n0.25,c,dög,600\n";
  expect_clean(text, {{.label = "kind"}, {"NOTE"}});
  expect_clean(text, {{.label = "3"}, {"2"}});
  EXPECT_THAT(error_in(text, {{.label = "knid"}}),
              HasSubstr("no column 'knid', which data.label names; it has x, note"));
  EXPECT_THAT(error_in(text), HasSubstr("it is not clear which column holds the labels"));
}

TEST_F(TextFile, ATestSetsColumnsGoByTheirNames) {
  scratch.write("train.csv", "x,y,label\n1,2,a\n3,4,b\n");
  scratch.write("test.csv", "label,Y,x\nb,6,5\n");
  const auto dataset = load(scratch.path());
  EXPECT_THAT(values_of(dataset.test), ElementsAre(5, 6));
  EXPECT_THAT(dataset.test.labels, ElementsAre(1));
}

TEST_F(TextFile, AFaultInATableIsNamedWithItsRow) {
  const std::vector<std::pair<std::string, std::string>> faults{
      {"1,2,a,9", "it has 4 cells, but the header has 3"},
      {"1,2", "it has 2 cells, but the header has 3"},
      {"1,two,a", "column 'y' holds 'two', which is no number"},
      {"inf,2,a", "column 'x' holds 'inf', which is not finite"},
      {"1e39,2,a", "column 'x' holds '1e39', which is not finite"},
      {"1,2,\"a", "a quote is never closed"},
      {"\"1,234\",2,a", "'1,234' may have decimals or thousands"}};
  for (const auto& [row, words] : faults) {
    for (const int before : {0, 2, 200}) {
      std::string text = "x,y,label\n";
      for (int line = 0; line < before; ++line) text += "3,4,b\n";
      text += row + "\n5,6,a\n7,8,b\n9,9,b\n";
      EXPECT_THAT(error_in(text), HasSubstr(fmt::format("my.csv, row {}: {}", before + 2, words)));
    }
  }
  EXPECT_THAT(error_in(""), HasSubstr("my.csv is empty"));
  EXPECT_THAT(error_in("x,label\n"), HasSubstr("holds no samples"));
  EXPECT_THAT(error_in("x,y,kind\n"), HasSubstr("holds no samples"));
  EXPECT_THAT(error_in("x,label\n1,a\n2,a\n"), HasSubstr("nothing to learn"));
}

TEST_F(TextFile, NumbersAsLabelsGoByTheirValue) {
  EXPECT_THAT(read("x,label\n1,+1\n2,-1\n3,1.0\n4,10\n").schema.classes, ElementsAre("-1", "1", "10"));
}

TEST_F(TextFile, LibsvmIsRecognisedWithIndicesFromZeroOrOne) {
  name = "a1a";
  expect_clean("dög 1:1.5 2:2\ncat 1:-3\ndög 1:.25 2:600\n");
  expect_clean("# Made by hand\r\ndög qid:3 1:2 0:1.5 \r\n\r\ncat\t0:-3 # A note\r\ndög 0:.25 1:600");
  for (const char* row : {"1 1:x", "1 1:nan", "1 2:1 2:1", "1:1 2:1", "1,2 1:1", "1 99999999999:1", "1 5"}) {
    EXPECT_THAT(error_in(fmt::format("0 1:1\n{}\n", row)), HasSubstr("a1a, row 2: ")) << row;
  }
  name = "my.svm";
  EXPECT_THAT(error_in("# Nothing\n"), HasSubstr("my.svm holds no samples"));
}

}  // namespace
}  // namespace paceline::test

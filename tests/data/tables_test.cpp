// Tables as they come: texts, gaps, identifiers, large offsets and labels.

#include <fmt/ranges.h>

#include "tests/data/loading.hpp"
#include "tests/support/expect_error.hpp"
#include "tests/support/scratch.hpp"

namespace paceline::test {
namespace {

using testing::ElementsAre;
using testing::ElementsAreArray;

class RawTable : public testing::Test {
 protected:
  // It is its own test set, so that nothing is held out.
  data::Dataset read(const std::string& text, const data::Wishes& wishes = {}) {
    const auto path = scratch.write("my.csv", text);
    notes.clear();
    return load({path, path, wishes}, &notes);
  }
  std::string error_in(const std::string& text, const data::Wishes& wishes = {}) {
    return error_of([&] { return read(text, wishes); });
  }
  std::vector<float> new_rows(const data::Dataset& trained, const std::string& text) {
    notes.clear();
    const auto log = [this](Severity, std::string_view line) { notes += line; };
    return values_of(data::load_examples(scratch.write("new.csv", text), trained.schema, false, log).samples);
  }
  // With x and a label after `cell_of`'s column.
  static std::string with_column(const std::string& name, const std::function<std::string(int)>& cell_of,
                                 int rows = 60) {
    std::string text = name + ",x,label\n";
    for (int row = 0; row < rows; ++row) text += fmt::format("{},{}.5,{}\n", cell_of(row), row % 7, row % 2);
    return text;
  }
  std::vector<std::string> inputs_of(const std::string& text, const data::Wishes& wishes = {}) {
    std::vector<std::string> inputs;
    std::ranges::transform(read(text, wishes).schema.layout.columns, std::back_inserter(inputs),
                           [](const auto& column) { return fmt::format("{}:{}", column.name, column.values()); });
    return inputs;
  }

  Scratch scratch;
  std::string notes;
};

TEST_F(RawTable, TextsBecomeCategoriesAndGapsAreFilledAndMarked) {
  for (const char* gap : {"", "NA", "n/a", "?", " ? ", "NaN", "NULL", "#N/A", "\\N"}) {
    const auto dataset = read(fmt::format("port,age,label\nS,10,a\nCherbourg,{0},b\n{0},30,a\n s ,20,b\n", gap));
    EXPECT_THAT(values_of(dataset.train),
                ElementsAreArray({1, 0, 0, 10, 0, 0, 1, 0, 20, 1, 0, 0, 1, 30, 0, 1, 0, 0, 20, 0}))
        << gap;
    EXPECT_THAT(notes, AllOf(HasSubstr("categories in column 'port' (2)"),
                             HasSubstr("marked in column 'port' (1), column 'age' (1)")));
  }
  EXPECT_THAT(values_of(read("n,kind,label\n2,None,a\nNone,-,b\n-,None,b\n").train),
              ElementsAreArray({2, 0, 1, 0, 2, 1, 0, 1, 2, 1, 1, 0}));
}

TEST_F(RawTable, NewRowsAreReadAsTheTrainingDataWas) {
  const auto trained = read("id,port,age,label\n7,S,10,a\n8,C,30,b\n");
  EXPECT_THAT(new_rows(trained, "Age;PORT;other\n5;c;x\n;Q;y\n"), ElementsAre(0, 1, 5, 0, 0, 20));
  EXPECT_THAT(notes, AllOf(HasSubstr("counts as none: 1, from row 3, where column 'PORT' holds 'Q'"),
                           HasSubstr("which are filled: 1, from row 3"), HasSubstr("'other' is no input")));
  for (const char* bare : {"9,C,5,a\n", "C,5\n", "port,age,label\nC,5,NA\n"}) {
    EXPECT_THAT(new_rows(trained, bare), ElementsAre(0, 1, 5)) << bare;
  }
  EXPECT_THAT(error_of([&] { return new_rows(trained, "9,C,5\n"); }), HasSubstr("may lack either the label or"));
  EXPECT_THAT(new_rows(trained, "port,age\nS,1\n,\nC,2\n,\n"), ElementsAre(1, 0, 1, 0, 1, 2));
  EXPECT_THAT(notes, HasSubstr("no prediction: 1, from row 3"));
  EXPECT_THAT(new_rows(read("2019,2020,label\n1,2,a\n3,4,b\n"), "2020,2019\n6,5\n"), ElementsAre(5, 6));
  EXPECT_THAT(new_rows(read("town,label\nSan Jose,a\nNew York,b\n"), "town\nNew York\nSan Jose\n"),
              ElementsAre(0, 1, 1, 0));
  EXPECT_THAT(error_of([&] { return new_rows(trained, "port,age\nS,old\n"); }),
              HasSubstr("row 2: column 'age' holds 'old'"));
}

TEST_F(RawTable, IdentifiersAndFreeTextAreLeftOutAndNamed) {
  const std::vector<std::pair<std::string, std::function<std::string(int)>>> columns{
      {"name", [](int row) { return fmt::format("\"Doe, no. {}\"", row); }},
      {"ticket", [](int row) { return fmt::format("{}{}", row % 2 == 0 ? "" : "PC ", 1000 + row); }},
      {"passenger", [](int row) { return std::to_string(1 + row * 7 % 60); }},
      {"CustomerId", [](int row) { return std::to_string(5000 + 13 * row); }}};
  for (const auto& [name, cell_of] : columns) {
    EXPECT_THAT(inputs_of(with_column(name, cell_of)), ElementsAre("x:1")) << name;
    EXPECT_THAT(notes, HasSubstr("'" + name + "' holds identifiers or free text, and is left out"));
    EXPECT_EQ(inputs_of(with_column(name, cell_of), {.kept = {name}}).size(), 2U);
  }
  EXPECT_THAT(inputs_of(with_column("CUSTOMERID", columns[3].second)), ElementsAre("x:1"));
  EXPECT_THAT(inputs_of(with_column("paid", columns[3].second)), ElementsAre("paid:1", "x:1"));
  EXPECT_THAT(inputs_of(with_column("shop_id", [](int row) { return std::to_string(row % 30); })),
              ElementsAre("shop_id:1", "x:1"));
  EXPECT_THAT(inputs_of(with_column("blank", [](int) { return ""; })), ElementsAre("x:1"));
}

TEST_F(RawTable, OnlyTheCommonestCategoriesGetAValue) {
  const auto town = [](int row) { return fmt::format("town {}", row < 4000 ? row % 5 : row < 6400 ? row / 2 : row); };
  EXPECT_THAT(inputs_of(with_column("town", town, 6500)), ElementsAre("town:1000", "x:1"));
  EXPECT_THAT(notes, HasSubstr("(1000, and 510 cells with rarer ones)"));
}

TEST_F(RawTable, NumbersAmongTextsAreCategoriesOnlyIfThatIsPlain) {
  const auto children = [](int row) { return row % 4 == 3 ? "3+" : std::to_string(row % 4); };
  EXPECT_THAT(inputs_of(with_column("children", children)), ElementsAre("children:4", "x:1"));
  const std::vector<std::pair<std::string, std::function<std::string(int)>>> doubtful{
      {"row 11: column 'n' holds '1O'", [](int row) { return row == 9 ? "1O" : std::to_string(row % 3); }},
      {"row 2: column 'n' holds '<0.1'", [](int row) { return row % 5 == 0 ? "<0.1" : fmt::format("{}.25", row); }},
      {"row 2: column 'n' holds '$0.50'", [](int row) { return fmt::format("${}.50", row); }},
      {"row 2: column 'n' holds '<0.35'", [](int row) { return fmt::format("{}{}.35", row % 5 < 2 ? "<" : "", row); }},
      {"row 2: column 'n' holds '0.5 mm'", [](int row) { return fmt::format("{}.5 mm", row); }},
      {"row 2: column 'n' holds '0 %'", [](int row) { return fmt::format("{} %", row % 3); }},
      {"row 3: column 'n' holds '1,000.5'",
       [](int row) { return row == 0 ? "3.5" : fmt::format("\"{},000.5\"", row); }}};
  for (const auto& [words, cell_of] : doubtful) EXPECT_THAT(error_in(with_column("n", cell_of)), HasSubstr(words));
}

TEST_F(RawTable, LargeOffsetsKeepTheirPrecision) {
  const auto trained = read("time,label\n1700000001,a\n1700000004,b\n1700000002.5,b\n");
  EXPECT_THAT(values_of(trained.train), ElementsAre(0, 3, 1.5));
  EXPECT_THAT(new_rows(trained, "time\n1700000000\n"), ElementsAre(-1));
  const auto libsvm = scratch.write("my.svm", "a 1:1700000001 2:1700000001\nb 1:1700000004\n");
  EXPECT_THAT(values_of(load({libsvm, libsvm}).train), ElementsAre(0, 1700000001, 3, 0));
}

TEST_F(RawTable, SeparatorsMayHaveSeveralSigns) {
  for (const char* sign : {"::", "||", ";;", "~|~", "<>", " :: ", "|||"}) {
    for (const char* header : {"a{0}b{0}label\n", ""}) {
      const auto text = fmt::format(fmt::runtime(header + std::string("1,5{0}2,5{0}x\n3{0}4{0}y\n5{0}6{0}x\n")), sign);
      EXPECT_THAT(values_of(read(text).train), ElementsAre(1.5, 2.5, 3, 4, 5, 6)) << text;
    }
  }
  EXPECT_THAT(inputs_of("type,n,label\nstd::map,1,a\nstd::set,2,b\nstd::map,3,a\n"), ElementsAre("type:2", "n:1"));
  EXPECT_THAT(inputs_of("genres,n,label\na|b,1,a\na;b|c|d,2,b\na|b,3,a\n"), ElementsAre("genres:2", "n:1"));
  EXPECT_THAT(values_of(read("1,x;y,a\n2,x;y,b\n", {{.label = "3"}}).train), ElementsAre(1, 1, 2, 1));
}

TEST_F(RawTable, ATableOfTextsAloneHasItsHeaderFound) {
  std::string rows;
  for (int row = 0; row < 12; ++row)
    rows += fmt::format("{},{}\n", row % 3 == 0 ? "red" : "blue", row % 2 == 0 ? "p" : "e");
  EXPECT_THAT(inputs_of("cap,edible\n" + rows, {{.label = "2"}}), ElementsAre("cap:2"));
  EXPECT_EQ(read(rows, {{.label = "2"}}).train.size(), 12U);
  EXPECT_THAT(inputs_of("cap,p\n" + rows, {{.label = "p"}}), ElementsAre("cap:2"));
  std::string wider = "cap,stem,p\n";
  for (int row = 0; row < 12; ++row)
    wider += fmt::format("{},{},{}\n", row % 3 == 0 ? "red" : "blue", row < 5 ? "thin" : "wide", "pe"[row % 2]);
  EXPECT_THAT(inputs_of(wider, {{.label = "3"}}), ElementsAre("cap:2", "stem:2"));
  EXPECT_EQ(read(",,blue,yes\n1,2,blue,no\n3,4,red,yes\n", {{.label = "4"}}).train.size(), 3U);
}

TEST_F(RawTable, ALabelIsAskedForWhereSeveralColumnsCouldBeIt) {
  for (const auto& [header, names] :
       std::vector<std::pair<std::string, std::string>>{{"fare,survived,sex", "column 'survived', column 'sex'"},
                                                        {"fare,class,sex", "column 'class', column 'sex'"},
                                                        {"fare,target,label", "column 'label', column 'target'"}}) {
    EXPECT_THAT(error_in(header + "\n1.5,0,m\n2.5,1,f\n3.5,0,f\n4.5,1,m\n"), HasSubstr("(it could be " + names + ")"));
  }
  EXPECT_EQ(read("fare,sex,class\n1.5,m,0\n2.5,f,1\n").schema.layout.label, "class");
  EXPECT_EQ(read("class,fare\n0,1.5\n1,2.5\n").schema.layout.label, "class");
}

TEST_F(RawTable, NamedColumnsAreNoImage) {
  const auto shape_with = [&](const char* prefix) {
    std::vector<std::string> names(64, prefix);
    for (std::size_t column = 0; column < names.size(); ++column) names[column] += std::to_string(column);
    const std::vector ones(64, 1);
    return read(fmt::format("{0},label\n{1},a\n{1},b\n", fmt::join(names, ","), fmt::join(ones, ",")))
        .train.values.shape.text();
  };
  EXPECT_EQ(shape_with("q"), "64 values");
  EXPECT_EQ(shape_with(""), "8x8x1");
}

TEST_F(RawTable, SpellingsOfALabelAreOneClass) {
  const auto dataset =
      read("x,label\n1,Cafe\u0301 noir\n2,CAFÉ  NOIR\n3,café\u00A0noir\n4,Zoo\n5,apple\n6,CAFÉ  NOIR\n");
  EXPECT_THAT(dataset.schema.classes, ElementsAre("apple", "CAFÉ  NOIR", "Zoo"));
  EXPECT_THAT(dataset.train.labels, ElementsAre(1, 1, 1, 2, 0, 1));
  EXPECT_THAT(notes, HasSubstr("spellings of one class"));
  EXPECT_THAT(read("x,label\n1,1.1\n2,1.10\n3,1.2\n4,1 2\n5,12\n").schema.classes,
              ElementsAre("1 2", "1.1", "1.10", "1.2", "12"));
  EXPECT_THAT(read("x,label\n1,>50K\n2,<=50K\n3,>50K.\n").train.labels, ElementsAre(1, 0, 1));
  EXPECT_THAT(read("x,label\n1,+\n2,-\n3,None\n").schema.classes, ElementsAre("+", "-", "None"));
}

TEST_F(RawTable, ARowWithoutALabelIsLeftOutAsIfItWereNotThere) {
  const auto clean = read("x,label\n1,0\n,1\n3,1\n");
  for (const char* gap : {"", "NA", "?", "nan", "None", "-"}) {
    const auto dataset = read(fmt::format("x,label\n1,0\n900,{0}\n,1\nTotal,{0}\n3,1\n", gap));
    EXPECT_EQ(values_of(dataset.train), values_of(clean.train)) << gap;
    EXPECT_THAT(dataset.schema.classes, ElementsAre("0", "1"));
    EXPECT_THAT(notes, HasSubstr("no label, and are left out: 2, from row 3"));
  }
}

TEST_F(RawTable, ATestSetWithNoneOfTheClassesIsRefused) {
  const data::Settings settings{scratch.write("a.csv", "x,label\n1,>50K\n2,<=50K\n"),
                                scratch.write("b.csv", "x,label\n1,high\n")};
  EXPECT_THAT(error_of([&] { return load(settings); }), HasSubstr("the test set has labels such as 'high'"));
}

TEST_F(RawTable, TheFirstOtherLetterMayComeLateOrAtABlocksEnd) {
  for (const std::size_t before : {100U, 65'533U, 65'534U, 65'535U, 200'000U}) {
    for (const char* label : {"dög", "d\xF6g"}) {
      std::string text = "x,label\n1,cat\n";
      text += std::string(before - text.size() - 3, '\n') + "2," + label + "\n";
      EXPECT_THAT(read(text).schema.classes, ElementsAre("cat", "dög")) << before;
    }
  }
  EXPECT_THAT(error_in("x,label\n1,ö\n" + std::string(200'000, '\n') + "2,\xF6\n"),
              HasSubstr("my.csv:200003: the file is in UTF-8, but"));
}

}  // namespace
}  // namespace paceline::test

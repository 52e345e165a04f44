// A resumed run is the same run.

#include <numeric>
#include <set>

#include "tests/data/loading.hpp"
#include "tests/support/expect_error.hpp"
#include "tests/support/scratch.hpp"

namespace paceline::test {
namespace {

class Resuming : public testing::Test {
 protected:
  // Some rows are there twice.
  static std::string rows(int from, int to, const char* form = "{0},{1},{2},n{3}\n") {
    std::string text;
    for (int row = from; row < to; ++row) {
      text += fmt::format(fmt::runtime(form), row % 80, row % 80 % 3 == 0 ? "red" : "blue", row % 2, row);
    }
    return text;
  }
  data::Dataset resume(const std::string& text) {
    scratch.write("my.csv", text);
    return data::load_dataset(settings, data::record_of(text_of(first)),
                              [this](Severity, std::string_view line) { notes += line; });
  }
  std::string refusal(const std::string& text) {
    return error_of([&] { return resume(text); });
  }
  static std::multiset<float> numbers_in(const data::Samples& samples) {
    const auto values = values_of(samples);
    return {values.begin(), values.end()};
  }

  Scratch scratch;
  std::string notes;
  const std::string header = "x,colour,label,note\n";
  data::Settings settings{.path = scratch.write("my.csv", header + rows(0, 100)), .validation_share = 0.1};
  const data::Dataset first = load(settings);
};

TEST_F(Resuming, ColumnsGoByName) {
  for (const auto& text : {header + rows(0, 100), "Label;NOTE;colour;x\n" + rows(0, 100, "{2};{3};{1};{0}\n"),
                           "x,colour,label\n" + rows(0, 100, "{0},{1},{2}\n")}) {
    const auto again = resume(text);
    EXPECT_EQ(values_of(again.train), values_of(first.train));
    EXPECT_EQ(again.test.rows, first.test.rows);
    EXPECT_EQ(again.validation.rows, first.validation.rows);
    EXPECT_EQ(text_of(again), text_of(first));
  }
}

TEST_F(Resuming, HeldOutSamplesStayHeldOutWhereverRowsAreAdded) {
  const std::string added = "1000.5,green,1,\n" + rows(0, 9);
  for (const auto& text : {rows(0, 100) + added, added + rows(0, 100), rows(50, 100) + added + rows(0, 50)}) {
    const auto again = resume(header + text);
    EXPECT_EQ(numbers_in(again.test), numbers_in(first.test));
    EXPECT_EQ(numbers_in(again.validation), numbers_in(first.validation));
    EXPECT_EQ(again.train.size(), first.train.size() + 10);
    EXPECT_EQ(again.schema.normalisation.mean, first.schema.normalisation.mean);
  }
}

TEST_F(Resuming, CopiesOfHeldOutSamplesGetAWarning) {
  (void)resume(header + rows(0, 100) + "1000,red,1,\n");
  EXPECT_THAT(notes, testing::Not(HasSubstr("equal a held-out")));
  (void)resume(header + rows(0, 100) + rows(0, 100));
  EXPECT_THAT(notes, HasSubstr("equal a held-out"));
}

TEST_F(Resuming, AnyOtherChangeToTheDataIsNamed) {
  for (const auto& [text, words] : std::vector<std::pair<std::string, std::string>>{
           {header + rows(1, 100), "1 of the run's 100 samples"},
           {header + "0,red,1,n0\n" + rows(1, 120), "1 of the run's 100 samples"},
           {header + rows(0, 100) + "1,red,7,\n", "has the label '7'"},
           {"size,colour,label,note\n" + rows(0, 100), "has no column 'x'"},
           {"x,colour,kind,note\n" + rows(0, 100), "no column of labels, 'label'"},
           {"x,colour,label,weight\n" + rows(0, 100), "has the new column 'weight'"},
           {"label,colour,x,note\n" + rows(0, 100), "has the label '2'"}}) {
    EXPECT_THAT(refusal(text), HasSubstr(words));
  }
}

TEST_F(Resuming, OtherSettingsAreNamed) {
  const auto usual = settings;
  for (const auto& [change, words] : std::vector<std::pair<std::function<void()>, std::string>>{
           {[&] { settings.wishes.layout.label = "colour"; }, "data.label is 'colour', but the run's is 'label'"},
           {[&] { settings.wishes.ignored = {"X"}; }, "data.ignore has 'X'"},
           {[&] { settings.wishes.kept = {"note"}; }, "data.keep has 'note'"},
           {[&] { settings.test_share = 0.3; }, "data.test_share is 0.3, but the run's is 0.2"},
           {[&] { settings.validation_share = 0.2; }, "data.validation is 0.2"},
           {[&] { settings.test = settings.path; }, "see data.test"},
           {[&] { settings.wishes = {{.label = "3"}, {"note"}}; }, "(no error)"}}) {
    settings = usual;
    change();
    EXPECT_THAT(refusal(header + rows(0, 100)), HasSubstr(words));
  }
}

TEST(Fingerprint, OfManySamplesFindsOneChangeOrManyLosses) {
  std::vector<std::uint64_t> hashes(40'000);
  std::iota(hashes.begin(), hashes.end(), 0U);
  auto ids = data::ids_of(hashes, std::vector<std::uint32_t>(hashes.size()));
  const data::Fingerprint fingerprint{std::span(ids).first(30'000)};
  const auto verdict = [&](std::span<const data::SampleId> now) {
    return error_of([&] { fingerprint.require_within(now, "it"); });
  };
  EXPECT_EQ(verdict(ids), "(no error)");
  EXPECT_THAT(verdict(std::span(ids).subspan(50)), HasSubstr("some of the run's 30000 samples"));
  ++*std::max_element(ids.begin(), ids.begin() + 30'000);
  EXPECT_THAT(verdict(std::span(ids).first(30'000)), HasSubstr("have changed"));
}

}  // namespace
}  // namespace paceline::test

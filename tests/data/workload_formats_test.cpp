#include <fmt/ranges.h>

#include "data/readers/corpus.hpp"
#include "data/readers/ratings.hpp"
#include "data/readers/regression.hpp"
#include "tests/support/expect_error.hpp"
#include "tests/support/scratch.hpp"

namespace paceline::test {
namespace {

// Each gives what was read as a text, or else the error.
class WorkloadFormats : public testing::Test {
 protected:
  template <class Read>
  static std::string outcome(Read read) {
    std::string text;
    const auto error = error_of([&] { read(text); });
    return error == "(no error)" ? text : error;
  }

  std::string ratings(const std::string& content, const data::RatingColumns& columns = {}) {
    return outcome([&](std::string& text) {
      const auto [users, items, entries] = data::read_ratings({scratch.write("file", content)}, columns, quiet);
      for (const auto [user, item, value] : entries) text += fmt::format("{}/{}={} ", users[user], items[item], value);
    });
  }

  std::string corpus_at(const std::filesystem::path& path, const data::CorpusSettings& settings = {}) {
    return outcome([&](std::string& text) {
      const data::Corpus read = data::read_corpus(path, settings, quiet);
      for (std::size_t document = 0; document < read.documents(); ++document) {
        for (auto at = read.starts[document]; at < read.starts[document + 1]; ++at)
          text += read.words[read.tokens[at]] + " ";
        text += "|";
      }
    });
  }
  std::string corpus(const std::string& content, const data::CorpusSettings& settings = {}) {
    return corpus_at(scratch.write("file", content), settings);
  }

  std::string regression(const std::string& content, const std::string& label = "") {
    return outcome([&](std::string& text) {
      const data::Regression read = data::read_regression({scratch.write("file", content)}, {{.label = label}}, quiet);
      text = fmt::format("{}", fmt::join(read.targets, " "));
      for (std::size_t feature = 0; feature < read.features.size(); ++feature) {
        text += fmt::format(" | {}:", read.names[feature]);
        for (const auto [sample, value] : read.features[feature]) text += fmt::format(" {}={}", sample, value);
      }
    });
  }

  Scratch scratch;
  const LogSink quiet = [](Severity, std::string_view) {};
};

TEST_F(WorkloadFormats, RatingsAreTheSameHoweverTheyWereSaved) {
  for (const auto* content : {
           "user,item,rating\n10,2,4.5\n9,1,3\n9,2,1\n",
           "9,1,3\n9,2,1\n10,2,4.5",
           "\xEF\xBB\xBFMay\r\n\r\nRating;MovieId;UserId;time\r\n4,5;2;10;7\r\n3;1;9;7\r\n;;;\r\n1;2;9;7\r\n",
           "9::1::3::978300760\n9::2::1::978300761\n10::2::4.5::978300762\n",
           "rating_id,user_id,movie_id,rating\n1,9,1,3\n2,9,2,1\n3,10,2,4.5\n",
           "User-ID;ISBN;Book-Rating\n9;1;3\n9;2;1\n10;2;4,5\n",
           ",who,what,how good\n0,9,1,3\n1,9,2,1\n2,10,2,4.5\n",
           "%%MatrixMarket matrix coordinate real general\n% a comment\n10 2 3\n10 2 4.5\n9 1 3\n\n9 2 1\n",
           "\xEF\xBB\xBF%%MATRIXMARKET Matrix Coordinate Real General\r10\t2\t3\r10\t2\t45e-1\r9\t1\t3\r9\t2\t1",
       }) {
    EXPECT_EQ(ratings(content), "9/1=3 9/2=1 10/2=4.5 ") << content;
  }
  EXPECT_EQ(ratings("1,ann,dune,4\n2,bo,\"it, again\",2\n", {.ignored = {"1"}}), "ann/dune=4 bo/it, again=2 ");
  EXPECT_EQ(ratings("a,b,c,d\n1,2,3,4\n", {"d", "1", "C"}), "4/1=3 ");
  EXPECT_EQ(ratings("%%MatrixMarket matrix array integer general\n2 2\n1\n2\n3\n4\n"), "1/1=1 1/2=3 2/1=2 2/2=4 ");
  EXPECT_EQ(ratings("%%MatrixMarket matrix array real symmetric\n2 2\n1\n2\n3\n"), "1/1=1 1/2=2 2/1=2 2/2=3 ");
  EXPECT_EQ(ratings("%%MatrixMarket matrix coordinate real skew-symmetric\n2 2 1\n2 1 5\n"), "1/2=-5 2/1=5 ");
}

TEST_F(WorkloadFormats, DoubtfulRatingsGetAWarning) {
  for (const auto& [rows, doubt] :
       std::vector<std::pair<std::string, std::string>>{{"Ann,2,3\nann,1,3", "only in letter case"},
                                                        {"ann,1,3\nTotal,1,3", "is a sum"},
                                                        {"1,1,3\n1,2,NA", "no rating, and are left out: 1, from row 3"},
                                                        {"1,1,3\nNA,2,3", "if it stands for none"},
                                                        {"1,1,3\n1,1,4", "rated twice"}}) {
    std::string warnings;
    (void)data::read_ratings({scratch.write("file", "user,item,rating\n" + rows)}, {},
                             [&](Severity severity, auto line) {
                               if (severity == Severity::warning) warnings += line;
                             });
    EXPECT_THAT(warnings, HasSubstr(doubt));
  }
}

TEST_F(WorkloadFormats, BadRatingsNameTheirCause) {
  const std::string banner = "%%MatrixMarket matrix coordinate real general\n";
  for (const auto& [content, cause] : std::vector<std::pair<std::string, std::string>>{
           {"", "is empty"},
           {"user,item,rating\n", "holds no ratings"},
           {"no,user,title,rating\n1,2,3,4\n", "not clear which columns"},
           {"user,item,rating,score\n1,2,3,4\n", "could both be the rating"},
           {"0,7,9,4\n1,8,9,5\n", "as data.user, data.item and data.label"},
           {"4.5,7,9\n3,8,9\n", "not clear which columns"},
           {"who,what,when,how\n1,2,3,4000\n", "not clear which columns"},
           {"1,2\n3,4\n", "needs a user, an item and a rating"},
           {"user,item,rating\n1,2,3\n1,3,inf\n", "row 3: column 'rating' holds 'inf'"},
           {"user_id,business_id,stars,product_category\n1,2,3,a\n", "not clear which columns"},
           {"4,70,90\n3,80,91\n", "not clear which columns"},
           {"70,90,978300760\n", "not clear which columns"},
           {"user,item,rating\n1,2,3\n,3,1\n", "row 3: column 'user' is empty"},
           {banner + "2 2 2\n1 1 1\n", "ends where it should have a row, a column and a value"},
           {banner + "2 2 1\n1 1 1\n2 2 1\n", "line 4: there are more entries"},
           {banner + "2 2 1\n0 1 1\n", "line 3: the row is '0', but must be a whole number from 1 to 2"},
           {banner + "2 2 1\n1 1 1,5\n", "line 3: '1 1 1,5' should be"},
           {banner + "2 2 99999999999\n", "the count of entries"},
           {"%%MatrixMarket matrix coordinate pattern general\n1 1 1\n1 1\n", "only a matrix of real numbers"},
       }) {
    EXPECT_THAT(ratings(content), HasSubstr(cause));
  }
}

TEST_F(WorkloadFormats, DocumentsAreTheSameHoweverTheyWereSaved) {
  const std::string expected = "café cat cat |dog's r2d2 |";
  EXPECT_EQ(corpus("The cat, a 'cat' and 1 café.\nR2D2 is the dog's\n"), expected);
  EXPECT_EQ(corpus("\xEF\xBB\xBF"
                   "CAT—CAT “CAFÉ”\r\n\r\n\r\nDOG’S\tR2D2"),
            expected);
  EXPECT_EQ(corpus("cat caf\xE9\ncat\n%\n%\n\ndog\x92s\nr2d2\n%\n"), expected);

  std::filesystem::create_directories(scratch.path() / "texts/.git");
  scratch.write("texts/a.txt", "cat café\n\ncat\n");
  scratch.write("texts/b.txt", "dog's\nr2d2\n");
  scratch.write("texts/b.dat", std::string("index\0", 6));
  scratch.write("texts/.git/config", "hidden");
  std::filesystem::create_symlink("a.txt", scratch.path() / "texts/c.txt");
  EXPECT_EQ(corpus_at(scratch.path() / "texts"), expected);

  std::filesystem::create_directory(scratch.path() / "bags");
  scratch.write("bags/vocab.pets.txt", "r2d2\r\ncat\r\nunused\r\ndog's\r\ncafé\r\n\r\n");
  const auto bags = scratch.write("bags/DocWord.pets.txt", "Pets\n2\n5\n4\n2 1 1\n1,2,2\n\n2 4 1\n1 5 1\n");
  EXPECT_EQ(corpus_at(bags), expected);
  EXPECT_EQ(corpus_at(bags.parent_path()), expected);
  EXPECT_EQ(corpus("3\n10\n2\n1 10 1\n3 9 2\n"), "10 ||9 9 |");
  EXPECT_EQ(corpus("the cat Dog\nthe dog cow", {false, {"DOG"}, 2}), "the |the |");
}

TEST_F(WorkloadFormats, BadDocumentsNameTheirCause) {
  EXPECT_THAT(corpus("the 12 of a\n"), HasSubstr("holds no words"));
  EXPECT_THAT(corpus("cat", {.min_count = 2}), HasSubstr("data.min_count"));
  EXPECT_THAT(corpus(std::string("cat\0", 4)), HasSubstr("is not a text file"));
  EXPECT_THAT(corpus("1\n2\n2\n1 1 1\n"), HasSubstr("ends where it should have a document"));
  EXPECT_THAT(corpus("1\n2\n1\n1 3 1\n"), HasSubstr("line 4: the word is '3'"));
  EXPECT_THAT(corpus("1\n2\n2\n1 1 1000000000\n1 2 1000000000\n"), HasSubstr("line 5: that makes more than"));
  scratch.write("vocab.txt", "one\n");
  EXPECT_THAT(corpus("1\n2\n1\n1 1 1\n"), HasSubstr("does not have the 2 words"));
  EXPECT_THAT(corpus_at(scratch.path() / "absent"), HasSubstr("No such file"));
}

TEST_F(WorkloadFormats, RegressionsAreTheSameHoweverTheyWereSaved) {
  EXPECT_EQ(regression("0.5 1:2 # a comment\r\n\r\n-1e0 2:3.25\r\n"), "0.5 -1 | 1: 0=2 | 2: 1=3.25");
  EXPECT_EQ(regression("2,0,0.5\n0,3.25,-1\n", "3"), "0.5 -1 | 1: 0=2 | 2: 1=3.25");
  EXPECT_EQ(regression("0.5 0:2\n-1 1:3.25\n"), "0.5 -1 | 0: 0=2 | 1: 1=3.25");
  for (const auto* content : {"a,b,target\n2,0,0.5\n0,3.25,-1\n", "Title\nY;id;a;b\n0,5;1;2;0\n-1;2;0;3,25\n"}) {
    EXPECT_EQ(regression(content), "0.5 -1 | a: 0=2 | b: 1=3.25") << content;
  }
  const auto timed = scratch.write("timed.csv", "time,x,y\n2024-01-01 12:30:00,1,2\n");
  EXPECT_THAT(data::read_regression({timed}, {.ignored = {"time"}}, quiet).targets, testing::ElementsAre(2));
  EXPECT_THAT(regression("1 1:2\ninf 1:3\n"), HasSubstr("row 2: its target 'inf' is no finite number"));
  EXPECT_THAT(regression("1 99999999999:2\n"), HasSubstr("past the limit"));
  EXPECT_THAT(regression("1,2\n3,4\n"), HasSubstr("not clear which column holds the targets"));
  EXPECT_THAT(regression("a,b\n1,2\n", "c"), HasSubstr("has no column 'c', which data.label names; it has a, b"));
  EXPECT_THAT(regression("target,y,x\n1,2,3\n"), HasSubstr("it could be column 'target', column 'y'"));
  EXPECT_EQ(regression("t,town,y\n1700000001,a,1\n1700000003,NA,2\n1700000009,a,NA\n"),
            "1 2 | t: 1=2 | town=a: 0=1 | town is missing: 1=1");
  EXPECT_THAT(regression("y\n1\n2\n"), HasSubstr("no features"));
}

}  // namespace
}  // namespace paceline::test

// The parser of users' files that $PACELINE_PARSER names.

#include <sys/resource.h>

#include <csignal>
#include <sstream>

#include "data/readers/cache.hpp"
#include "data/readers/corpus.hpp"
#include "data/readers/formats.hpp"
#include "data/readers/picture.hpp"
#include "data/readers/ratings.hpp"
#include "data/readers/regression.hpp"
#include "data/readers/split_file.hpp"
#include "report/writers.hpp"
#include "tests/fuzz/input_file.hpp"
#include "train/saved_model.hpp"

namespace paceline::test {
namespace {

// A short LIBSVM file may stand for gigabytes of zeros, which only take time.
constexpr rlimit spool_bytes{4 << 20, 4 << 20};

// As training data, and then as new samples for the model that it gave.
void read_samples(data::Format format, const std::string& path) {
  const data::Source source{format, {{path}}, data::Entry{path}};
  data::Wishes wishes;
  for (const bool needs_labels : {true, false}) {
    wishes.needs_labels = needs_labels;
    auto spool = data::Spool::nameless(std::filesystem::temp_directory_path());
    const auto contents = data::convert(source, wishes, spool);
    check(spool.size() == contents.count * contents.values.row_bytes(), "every sample is whole");
    check(contents.labels.size() == (needs_labels ? contents.count : 0), "every sample has its label");
    check(data::layout_of(text_of(contents.layout)) == contents.layout, "a layout can be stored");
    wishes = {.layout = contents.layout, .follows = data::Wishes::Follows::model};
  }
}

// A few bytes may stand for a large picture, which only takes time.
void read_picture(const std::string& path) {
  if (data::read_picture({path}, true).shape.count() > data::max_sample_values) return;
  const auto picture = data::read_picture({path});
  check(picture.pixels.size() == picture.shape.count(), "a picture has all its pixels");
}

void read_split(const std::string& path) {
  const data::Samples train{{}, {0, 1, 3, 4, 5}, {0, 0, 1, 1, 1}};
  for (const auto& part : data::read_split(path, train, 6, 0).parts_for(2)) check(!part.empty(), "each has a part");
}

void report_on(const std::string& path) {
  const History history({read_role_log(path, true)});
  const std::array accounts{account_of(history, "run")};
  std::ostringstream page;
  write_page(page, accounts);
  check(page.str().find("<script") == std::string::npos, "a log's texts stay texts");
  write_trace(page, history, accounts[0]);
}

void parse(std::string_view parser, const std::string& path) {
  const LogSink quiet = [](Severity, std::string_view) {};
  if (parser == "ratings") return (void)data::read_ratings({path}, {}, quiet);
  if (parser == "corpus") return (void)data::read_corpus(path, {.max_tokens = 1 << 16}, quiet);
  if (parser == "regression") return (void)data::read_regression({path}, {}, quiet);
  if (parser == "arrays") return read_samples(data::Format::arrays, path);
  if (parser == "cifar") return read_samples(data::Format::cifar, path);
  if (parser == "picture") return read_picture(path);
  if (parser == "events") return report_on(path);
  if (parser == "split") return read_split(path);
  if (parser == "model") return (void)train::SavedModel(path);
  check(parser == "csv" || parser == "libsvm", "PACELINE_PARSER names a parser");
  (void)data::looks_like_libsvm({path});
  read_samples(parser == "csv" ? data::Format::csv : data::Format::libsvm, path);
}

}  // namespace
}  // namespace paceline::test

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  using namespace paceline::test;
  std::signal(SIGXFSZ, SIG_IGN);
  ::setrlimit(RLIMIT_FSIZE, &spool_bytes);
  const char* parser = std::getenv("PACELINE_PARSER");
  read_as_file(bytes, size, [&](const std::string& path) { parse(parser != nullptr ? parser : "", path); });
  return 0;
}

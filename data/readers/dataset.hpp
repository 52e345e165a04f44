#pragma once

#include <chrono>

#include "data/readers/collector.hpp"
#include "data/readers/record.hpp"
#include "data/readers/sources.hpp"

namespace paceline::data {

/// A job's `[data]`, as far as it decides the samples.
struct Settings {
  /// How long a batch service may take to answer.
  struct Patience {
    std::chrono::milliseconds at_start{};
    std::chrono::milliseconds later{};
    LogSink log;  ///< Any thread. It may be empty.
  };

  std::filesystem::path path;
  std::filesystem::path test;  ///< Empty unless it lies elsewhere.
  Wishes wishes;
  double test_share = 0.2;  ///< Is held out if there is no test set.
  double validation_share = 0;
  Patience patience;
};

/// Whether a data.path is the address of a batch service.
[[nodiscard]] inline bool is_service(std::string_view path) {
  return path.starts_with("grpc://") || path.starts_with("grpc+tls://");
}

struct Dataset : Record {
  Samples train;
  Samples validation;
  Samples test;
  std::size_t source_rows = 0;  ///< Of the training data, before any were held out.
  std::string id;               ///< The same only for the same record and samples, in the same order.
};

/// Throws Error, naming the file and row at fault. It logs all that it guessed, changed or left out. What is held out
/// has its share of each class, and is the same every time.
[[nodiscard]] Dataset load_dataset(const Settings& settings, const LogSink& log);
/// For a run that has begun: with its schema and its held-out samples. Added samples are for training. Throws Error,
/// naming any other difference.
[[nodiscard]] Dataset load_dataset(const Settings& settings, const Record& record, const LogSink& log);

/// Samples for a trained model: the test set at `path` if that has two.
struct Examples {
  Samples samples;
  std::vector<std::string> files;  ///< By sample, if each is a file.
};
[[nodiscard]] Examples load_examples(const std::filesystem::path& path, const Schema& schema, bool with_labels,
                                     const LogSink& log);

}  // namespace paceline::data

#pragma once

#include <paceline/error.hpp>

#include "data/readers/dataset.hpp"
#include "data/readers/split_file.hpp"
#include "models/architecture.hpp"
#include "train/job/job.hpp"

namespace paceline::train {

/// Throws Error, naming the setting, as do the functions below.
[[nodiscard]] data::Settings data_settings(const Job& job);
/// With a record, as the run has had it so far.
[[nodiscard]] data::Dataset dataset_of(const data::Settings& settings, const std::optional<data::Record>& record,
                                       const LogSink& log);

/// A job's data, and the model that suits it.
struct Problem {
  Problem(const Job& job, data::Dataset loaded);

  data::Dataset dataset;
  models::Architecture architecture;
  std::vector<models::Parameter> parameters;
};

/// With a part for each of the workers that the job starts with.
[[nodiscard]] data::Split make_split(const Job& job, const data::Dataset& dataset);
/// Whether the launcher saves it in the run's folder, since workers that each made their own might disagree.
[[nodiscard]] bool keeps_split(const Job& job);
void save_split(const std::filesystem::path& path, const data::Split& split, const data::Dataset& dataset);
/// Warns if a part is very unlike the whole.
void review_split(const data::Split& split, const data::Dataset& dataset, const LogSink& log);

/// Calls `action`, and puts the setting's name before any Error.
template <class Action>
auto blaming(std::string_view setting, Action action) {
  try {
    return action();
  } catch (const Error& error) {
    throw Error(std::string(setting) + ": " + error.what(), error.kind());
  }
}

}  // namespace paceline::train

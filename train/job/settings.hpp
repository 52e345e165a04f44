#pragma once

#include <string_view>
#include <variant>
#include <vector>

#include "train/job/job.hpp"

namespace paceline::train {

/// The numbers that a setting takes.
struct Range {
  double least = 0;
  double most = 0;
  bool without_least = false;

  [[nodiscard]] bool holds(double value) const {
    return (without_least ? value > least : value >= least) && value <= most;
  }
};

/// One key of the job file, and where its value lies in a Job.
struct Setting {
  std::string_view key;
  std::variant<std::int64_t*, double*, std::optional<double>*, std::array<double, 2>*, bool*, std::string*,
               std::vector<std::int64_t>*, std::vector<std::string>*, std::optional<std::int64_t>*,
               std::optional<bool>*>
      value;
  Range range;                            ///< A string that has one may be given as a whole number.
  std::vector<std::string_view> choices;  ///< Empty for a string that is free.
  bool may_be_path = false;               ///< Besides the choices.
};

/// Every key, in the order that a job file is written in. Reading, --set and writing all go by this one list.
[[nodiscard]] std::vector<Setting> settings_of(Job& job);
/// Those of [consistency], which are also a stage's.
[[nodiscard]] std::vector<Setting> settings_of(Job::Mode& mode);

}  // namespace paceline::train

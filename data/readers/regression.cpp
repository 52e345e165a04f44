#include "data/readers/regression.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/errors.hpp"
#include "data/readers/formats.hpp"
#include "data/readers/libsvm.hpp"
#include "data/readers/table.hpp"

namespace paceline::data {
namespace {

constexpr std::size_t max_features = std::size_t{1} << 24;

void add_cell(Regression& to, std::size_t feature, float value) {
  if (value != 0) to.features[feature].push_back({static_cast<std::uint32_t>(to.targets.size()), value});
}

void end_sample(Regression& to, const Entry& file, double target) {
  if (to.targets.size() == max_samples) throw input_error("{} has more than {} samples", file.name(), max_samples);
  to.targets.push_back(static_cast<float>(target));
}

Regression from_libsvm(const Entry& file) {
  Regression result;
  std::size_t first_index = 1;
  for (LibsvmRows rows(file, max_features); rows.next();) {
    const double target = number_in(rows.label).value_or(NAN);
    if (!(std::abs(target) <= std::numeric_limits<float>::max())) {
      throw rows.fault(fmt::format("its target {} is no finite number", cited(rows.label)));
    }
    for (const auto [index, value] : rows.features) {
      first_index = std::min(first_index, index);
      if (index >= result.features.size()) result.features.resize(index + 1);
      add_cell(result, index, value);
    }
    end_sample(result, file, target);
  }
  if (first_index == 1 && !result.features.empty()) result.features.erase(result.features.begin());
  while (result.names.size() < result.features.size())
    result.names.push_back(std::to_string(result.names.size() + first_index));
  return result;
}

Regression from_table(const Entry& file, const std::string& label, std::span<const std::string> ignored,
                      const LogSink& log) {
  std::vector<std::string> known{"target", "label", "response", "y"};
  if (!label.empty()) known = {lower(label)};
  Table table(file, known);
  auto columns = usable_columns(table, ignored, log);
  std::optional<std::size_t> target;
  for (const auto& name : known) target = target ? target : table.called(name);
  if (!target && !label.empty()) throw table.absent("data.label", label);
  if (!target) {
    throw input_error(
        "{}: it is not clear which column holds the targets; give its name, or its number from 1, as data.label",
        table.name());
  }
  const auto target_column = *target;
  if (label.empty()) {
    log(Severity::info, fmt::format("{}: {} is taken for the targets; data.label names another", table.name(),
                                    table.describe(target_column)));
  }
  std::erase(columns, target_column);

  Regression result;
  result.features.resize(columns.size());
  for (const auto column : columns) {
    result.names.push_back(table.header().empty() ? std::to_string(column + 1) : table.header()[column]);
    std::ranges::replace(result.names.back(), '\n', ' ');
  }
  for (Row row; table.next(row);) {
    for (std::size_t at = 0; at < columns.size(); ++at)
      add_cell(result, at, static_cast<float>(table.number(row, columns[at])));
    end_sample(result, file, table.number(row, target_column));
  }
  return result;
}

}  // namespace

Regression read_regression(const Entry& file, const std::string& label, std::span<const std::string> ignored,
                           const LogSink& log) {
  const auto name = lower(file.path.filename().string());
  const bool is_a_table = name.find(".csv") != std::string::npos || name.find(".tsv") != std::string::npos;
  Regression result =
      !is_a_table && looks_like_libsvm(file) ? from_libsvm(file) : from_table(file, label, ignored, log);
  if (result.targets.empty()) throw input_error("{} holds no samples", file.name());
  if (result.features.empty()) throw input_error("{} has targets but no features", file.name());
  return result;
}

}  // namespace paceline::data

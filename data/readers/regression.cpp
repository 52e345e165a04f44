#include "data/readers/regression.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/errors.hpp"
#include "data/readers/formats.hpp"
#include "data/readers/libsvm.hpp"
#include "data/readers/table_samples.hpp"

namespace paceline::data {
namespace {

constexpr std::size_t max_features = std::size_t{1} << 24;

class RegressionDraft {
 public:
  RegressionDraft(const Entry& file, std::vector<std::string> names, std::vector<double> offsets, const Layout& layout)
      : file_(file.name()), takes_offsets_(!layout.is_version_1) {
    result_.features.resize(names.size());
    result_.names = std::move(names);
    if (takes_offsets_) result_.offsets = std::move(offsets);
  }

  void add_cell(std::size_t feature, double value) {
    const auto rest = static_cast<float>(value - (result_.offsets.empty() ? 0 : result_.offsets[feature]));
    if (rest != 0) result_.features[feature].push_back({static_cast<std::uint32_t>(targets_.size()), rest});
  }

  void end_sample(double target) {
    if (targets_.size() == max_samples) throw input_error("{} has more than {} samples", file_, max_samples);
    range_.add(targets_.emplace_back(target));
  }

  Regression finish() {
    if (targets_.empty()) throw input_error("{} holds no samples", file_);
    if (result_.features.empty()) throw input_error("{} has targets but no features", file_);
    if (takes_offsets_) result_.target_offset = range_.offset();
    for (const double target : targets_) result_.targets.push_back(static_cast<float>(target - result_.target_offset));
    return std::move(result_);
  }

 private:
  std::string file_;
  bool takes_offsets_;
  Regression result_;
  std::vector<double> targets_;
  Range range_;
};

Regression from_libsvm(const Entry& file, const Layout& layout) {
  std::size_t first = 1;
  std::size_t end = 0;
  LibsvmRanges ranges;
  for (LibsvmRows rows(file, max_features); rows.next();) {
    ranges.add(rows);
    if (rows.features.empty()) continue;
    first = std::min(first, rows.features.front().index);
    end = std::max(end, rows.features.back().index + 1);
  }
  std::vector<std::string> names;
  for (auto index = first; index < end; ++index) names.push_back(std::to_string(index));
  auto offsets = ranges.offsets(first, names.size());
  RegressionDraft draft(file, std::move(names), std::move(offsets), layout);
  for (LibsvmRows rows(file, end); rows.next();) {
    const double target = number_in(rows.label).value_or(NAN);
    if (!(std::abs(target) <= std::numeric_limits<float>::max())) {
      throw rows.fault(fmt::format("its target {} is no finite number", cited(rows.label)));
    }
    for (const auto [index, value] : rows.features) {
      if (index < first || index >= end) throw rows.fault("it has changed while it was read");
      draft.add_cell(index - first, value);
    }
    draft.end_sample(target);
  }
  return draft.finish();
}

Regression from_table(const Entry& file, Wishes wishes, const LogSink& log) {
  wishes.layout = infer_layout({&file, 1}, wishes, Target::number, log);
  std::vector<std::string> names;
  for (const Column& column : wishes.layout.columns) {
    const auto name = column.name.empty() ? std::to_string(column.place + 1) : column.name;
    if (column.categories.empty()) names.push_back(name);
    for (const auto& category : column.categories) names.push_back(fmt::format("{}={}", name, category));
    if (column.marks_missing) names.push_back(name + " is missing");
  }
  for (auto& name : names) std::ranges::replace(name, '\n', ' ');
  RegressionDraft draft(file, std::move(names), wishes.layout.offsets, wishes.layout);
  for (TableSamples rows(file, wishes, Target::number, log); rows.next();) {
    for (std::size_t feature = 0; feature < rows.values().size(); ++feature)
      draft.add_cell(feature, rows.values()[feature]);
    draft.end_sample(rows.target());
  }
  return draft.finish();
}

}  // namespace

Regression read_regression(const Entry& file, const Wishes& wishes, const LogSink& log) {
  const auto name = lower(file.path.filename().string());
  const bool is_a_table =
      is_columnar(file) || name.find(".csv") != std::string::npos || name.find(".tsv") != std::string::npos;
  return !is_a_table && looks_like_libsvm(file) ? from_libsvm(file, wishes.layout) : from_table(file, wishes, log);
}

}  // namespace paceline::data

#include "data/readers/table_samples.hpp"

#include <set>

#include "base/errors.hpp"
#include "data/readers/cells.hpp"

namespace paceline::data {

TableSamples::TableSamples(const Entry& file, const Wishes& wishes, Target target, const LogSink& log)
    : wishes_(wishes), log_(log), table_(file, known_names(wishes, target)) {
  for (const auto& note : table_.notes_on_titles()) log(Severity::info, note);
  const Layout& layout = wishes.layout;
  std::size_t values = 0;
  for (const Column& column : layout.columns) {
    Input& input = inputs_.emplace_back(Input{column});
    for (std::size_t at = 0; at < column.categories.size(); ++at)
      input.categories.emplace(category_key(column.categories[at]), at);
    values += column.values();
  }
  if (layout.columns.empty() && !wishes.is_users()) inputs_.resize(values = layout.shape.value_or(Shape()).count());
  values_.resize(values);

  const bool has_names = std::ranges::any_of(layout.columns, [](const Column& column) { return !column.name.empty(); });
  has_names && !table_.header().empty() ? place_by_name() : place_by_order(file);
  if (!label_ && wishes.needs_labels) {
    throw input_error("{} has the inputs but no column of labels{}", table_.name(),
                      layout.label.empty() ? "" : ", " + cited(layout.label));
  }
}

void TableSamples::place_by_name() {
  for (Input& input : inputs_)
    input.column.place = table_.locate(input.column.name, input.column.place, "the training data");
  const Layout& layout = wishes_.layout;
  const bool is_in_place = layout.label_place < table_.width() && table_.name_of(layout.label_place) == layout.label;
  label_ = is_in_place ? layout.label_place : table_.called(layout.label);
  for (const char* name : {"label", "labels", "target"}) {
    if (!label_ && wishes_.follows == Wishes::Follows::model) label_ = table_.find(name);
  }
  if (std::ranges::any_of(inputs_, [&](const Input& input) { return input.column.place == label_; })) label_.reset();
  if (!wishes_.is_users() && (label_ || !wishes_.needs_labels)) review_other_columns();
}

void TableSamples::review_other_columns() const {
  std::vector<bool> is_known(table_.width());
  for (const Input& input : inputs_) is_known[input.column.place] = true;
  if (label_) is_known[*label_] = true;
  for (const auto& name : wishes_.ignored) {
    if (const auto column = table_.called(name)) is_known[*column] = true;
  }
  std::set<std::string> left_out;
  for (const auto& name : wishes_.layout.left_out) left_out.insert(folded(name));
  const bool is_run = wishes_.follows == Wishes::Follows::run;
  for (std::size_t column = 0; column < table_.width(); ++column) {
    if (is_known[column] || table_.numbers_rows(column)) continue;
    const bool is_new = !left_out.contains(folded(table_.name_of(column)));
    if (is_run && is_new && wishes_.layout.width > 0) {
      throw input_error("{} has the new {}; name it in data.ignore, or start a new run", table_.name(),
                        table_.describe(column));
    }
    if (!is_run && !is_new) continue;
    log_(Severity::info,
         fmt::format("{}: {} is no input of the model, and is left out", table_.name(), table_.describe(column)));
  }
}

// The table has the training data's columns, or all but its label, or only the inputs and perhaps a label.
void TableSamples::place_by_order(const Entry& file) {
  const Layout& layout = wishes_.layout;
  if (table_.width() == layout.width) {
    label_ = layout.label_place;
    return;
  }
  if (table_.width() + 1 == layout.width && !wishes_.needs_labels) {
    if (table_.width() == inputs_.size() + 1) {
      throw input_error(
          "{} has no names for its columns, and may lack either the label or the column that training left out; "
          "give it a header, or all of the columns, or only the inputs",
          table_.name());
    }
    for (Input& input : inputs_) input.column.place -= input.column.place > layout.label_place ? 1 : 0;
    return;
  }
  auto columns = table_.columns_without(layout.width == 0 ? wishes_.ignored : std::span<const std::string>());
  std::erase_if(columns, [&](std::size_t column) { return table_.numbers_rows(column); });
  if (columns.size() == inputs_.size() + 1) {
    label_ = table_.called(layout.label);
    if (std::ranges::count(columns, label_) == 0) label_ = find_label(file, wishes_, columns, log_);
    std::erase(columns, label_);
  }
  if (columns.size() != inputs_.size()) {
    throw input_error("{} has {} columns, but the training data has {} inputs and a label", table_.name(),
                      columns.size(), inputs_.size());
  }
  for (std::size_t at = 0; at < columns.size(); ++at) inputs_[at].column.place = columns[at];
}

void TableSamples::count(Count& count, std::size_t column) const {
  if (count.times++ > 0) return;
  count.first = fmt::format("row {}, where {} holds {}", row_.line, table_.describe(column), cited(row_.cells[column]));
}

void TableSamples::encode(const Input& input, std::span<double> values) {
  const Column& column = input.column;
  const std::string& cell = row_.cells[column.place];
  const bool is_number = column.categories.empty();
  const bool lacks = is_number ? column.fill && is_missing_number(cell) : is_missing(cell);
  std::ranges::fill(values, 0);
  if (lacks && column.marks_missing) values.back() = 1;
  if (lacks && !column.marks_missing) count(unmarked_, column.place);
  if (is_number) {
    values.front() = lacks ? column.fill.value_or(0) : table_.number(row_, column.place);
  } else if (!lacks) {
    const auto category = input.categories.find(category_key(cell));
    category == input.categories.end() ? count(unseen_, column.place) : void(values[category->second] = 1);
  }
}

bool TableSamples::next() {
  while (table_.next(row_)) {
    if (first_line_ == 0) first_line_ = row_.line;
    last_line_ = row_.line;
    if (wishes_.needs_labels && label_ && is_missing_label(row_.cells[*label_], wishes_.layout)) {
      count(unlabelled_, *label_);
      continue;
    }
    std::span rest(values_);
    for (const Input& input : inputs_) {
      encode(input, rest.first(input.column.values()));
      rest = rest.subspan(input.column.values());
    }
    return true;
  }
  report();
  return false;
}

void TableSamples::report() const {
  const auto say = [&](const Count& count, Severity severity, std::string_view what) {
    if (count.times > 0)
      log_(severity, fmt::format("{}: {}: {}, from {}", table_.name(), what, count.times, count.first));
  };
  say(unlabelled_, Severity::warning, "rows that have no label, and are left out");
  if (wishes_.is_users()) return;
  Count empty;
  for (const auto line : table_.empty_rows()) {
    if (line > first_line_ && line < last_line_ && empty.times++ == 0) empty.first = fmt::format("row {}", line);
  }
  if (!wishes_.needs_labels)
    say(empty, Severity::warning, "rows of only empty cells, which get no number and no prediction");
  say(unseen_, Severity::info, "cells with a category that training had rarely or never, which counts as none");
  say(unmarked_, Severity::info, "missing cells where training had none, which are filled");
}

}  // namespace paceline::data

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "base/errors.hpp"
#include "data/readers/formats.hpp"
#include "data/readers/table.hpp"

namespace paceline::data {
namespace {

constexpr std::array usual_labels{"label", "labels", "class", "target"};

// Decides which columns of one file are the inputs and which the label.
class Columns {
 public:
  Columns(const Table& table, const Wishes& wishes, Collector& to) : table_(table), wishes_(wishes), to_(to) {
    const auto& header = table.header();
    const bool goes_by_name = !header.empty() && !wishes.layout.columns.empty();
    std::vector<bool> is_ignored(table.width());
    for (const auto& name : wishes.ignored) {
      const auto column = table_.called(name);
      if (!column && !wishes.follows) throw table_.absent("data.ignore", name);
      if (column && !goes_by_name) is_ignored[*column] = true;
    }
    if (!wishes.layout.label.empty()) label = table_.called(wishes.layout.label);
    if (!wishes.layout.label.empty() && !label && !wishes.follows)
      throw table_.absent("data.label", wishes.layout.label);
    for (std::size_t column = 0; column < table.width(); ++column) {
      if (is_ignored[column]) continue;
      if (column == label || !table.numbers_rows(column)) {
        inputs.push_back(column);
      } else if (!goes_by_name) {
        to.note(Severity::info, table.note_on_numbers(column));
      }
    }
    if (goes_by_name) {
      choose_by_name();
    } else if (wishes.follows && inputs.size() == wishes.layout.shape.value_or(Shape()).count()) {
      label.reset();
    } else {
      if (!label) label = guess_label();
      std::erase(inputs, label);
    }
    if (!label && wishes.needs_labels) throw input_error("{} has the inputs but no column of labels", table.name());
  }

  std::vector<std::size_t> inputs;
  std::optional<std::size_t> label;

 private:
  void choose_by_name() {
    const auto& header = table_.header();
    const auto& wanted = wishes_.layout.columns;
    std::vector<std::size_t> chosen;
    std::vector<bool> is_chosen(header.size());
    for (const auto& name : wanted) {
      // Mostly it is the next, and a search for each would take long in a wide table.
      const auto next = chosen.empty() ? 0 : chosen.back() + 1;
      const auto column = next < header.size() && header[next] == name ? next : table_.find(name);
      if (!column) throw table_.absent("the training data", name);
      is_chosen[chosen.emplace_back(*column)] = true;
    }
    std::erase_if(inputs, [&](std::size_t column) { return is_chosen[column]; });
    if (label && is_chosen[*label]) label.reset();
    if (!label && wishes_.needs_labels && !inputs.empty()) label = guess_label();
    std::erase(inputs, label);
    std::erase_if(inputs, [&](std::size_t column) {
      return std::ranges::any_of(wishes_.ignored, [&](const auto& name) { return table_.called(name) == column; });
    });
    for (const auto column : inputs) {
      to_.note(Severity::info,
               fmt::format("{}: {} is no input of the model, and is left out", table_.name(), table_.describe(column)));
    }
    inputs = std::move(chosen);
  }

  [[nodiscard]] std::size_t guess_label() const {
    const auto is_free = [&](auto column) { return std::ranges::count(inputs, column) > 0; };
    for (const char* name : usual_labels) {
      if (const auto column = table_.find(name); column && is_free(*column)) return *column;
    }
    std::vector<std::size_t> fitting;
    std::ranges::copy_if(inputs, std::back_inserter(fitting), [&](auto at) { return !table_.holds_numbers(at); });
    if (fitting == inputs && wishes_.layout.columns.empty()) {
      throw input_error("{} holds no rows with numbers", table_.name());
    }
    for (const auto column : inputs) {
      const bool is_outer = column == inputs.front() || column == inputs.back();
      const bool rest_are_numbers = fitting.empty() || table_.holds_numbers(fitting.front());
      if (is_outer && rest_are_numbers && table_.holds_whole_numbers(column)) fitting.push_back(column);
    }
    if (const auto y = table_.find("y"); y && std::ranges::count(fitting, *y) > 0) fitting = {*y};
    if (fitting.size() != 1) {
      throw input_error("{}: it is not clear which column holds the labels; give its name, or its number from 1, as {}",
                        table_.name(), wishes_.follows ? "--label" : "data.label");
    }
    to_.note(Severity::info, fmt::format("{}: {} is taken for the labels; data.label names another", table_.name(),
                                         table_.describe(fitting.front())));
    return fitting.front();
  }

  const Table& table_;
  const Wishes& wishes_;
  Collector& to_;
};

void read_file(const Entry& file, const Wishes& wishes, Collector& to) {
  std::vector<std::string> known(usual_labels.begin(), usual_labels.end());
  if (!wishes.layout.label.empty()) known.push_back(lower(wishes.layout.label));
  if (!wishes.layout.columns.empty()) known.push_back(lower(wishes.layout.columns.back()));
  Table table(file, known);
  const Columns columns(table, wishes, to);
  to.begin(table.name(), {.channels = columns.inputs.size()});
  for (const auto& note : table.notes_on_titles()) to.note(Severity::info, note);
  if (Layout& layout = to.layout(); layout.label.empty() && columns.label) {
    const bool is_named = !table.header().empty() && !table.header()[*columns.label].empty();
    layout.label = is_named ? table.header()[*columns.label] : std::to_string(*columns.label + 1);
    for (const auto column : columns.inputs) {
      if (!table.header().empty()) layout.columns.push_back(table.header()[column]);
    }
  }

  std::vector<float> sample(columns.inputs.size());
  std::size_t first_line = 0;
  std::string first_text;
  std::uint32_t first_label = 0;
  std::size_t with_first_label = 0;
  std::size_t count = 0;
  for (Row row; table.next(row); ++count) {
    for (std::size_t at = 0; at < sample.size(); ++at) {
      sample[at] = static_cast<float>(table.number(row, columns.inputs[at]));
    }
    to.add(sample);
    if (!columns.label || !wishes.needs_labels) continue;
    const auto text = table.text(row, *columns.label);
    if (std::isnan(number_in(text).value_or(0))) {
      throw table.fault(row, "its label is NaN; correct it, or remove the row");
    }
    const auto label = to.add_label(text);
    if (count == 0) std::tie(first_line, first_text, first_label) = std::tie(row.line, text, label);
    with_first_label += label == first_label ? 1 : 0;
  }
  if (table.header().empty() && with_first_label == 1 && count > 1 && !number_in(first_text)) {
    to.note(Severity::warning,
            fmt::format("{}: only row {} has the label {}; if it is a header, give that name as data.label",
                        table.name(), first_line, cited(first_text)));
  }
}

}  // namespace

void read_csv(const Source& source, Collector& to) {
  Wishes wishes = to.wishes();
  for (const Entry& file : source.files) {
    read_file(file, wishes, to);
    if (wishes.follows) continue;
    wishes.layout.columns = to.layout().columns;  // A further part may have another order.
    wishes.layout.label = to.layout().label;
  }
}

}  // namespace paceline::data

#include "data/readers/survey.hpp"

#include <set>

#include <fmt/ranges.h>

#include "base/errors.hpp"
#include "data/readers/cells.hpp"
#include "data/readers/profile.hpp"
#include "data/readers/table.hpp"

namespace paceline::data {
namespace {

constexpr std::size_t listed_in_a_note = 8;

std::vector<std::string> usual_labels(Target target) {
  if (target == Target::number) return {"target", "label", "response", "y"};
  return {"label", "labels", "target", "class"};
}

std::string listed(std::span<const std::string> items) {
  return fmt::format(
      "{}{}", fmt::join(items.first(std::min(items.size(), listed_in_a_note)), ", "),
      items.size() > listed_in_a_note ? fmt::format(" and {} more", items.size() - listed_in_a_note) : "");
}

class Survey {
 public:
  using Kind = Profile::Kind;

  Survey(std::span<const Entry> parts, const Wishes& wishes, Target target, const LogSink& log)
      : parts_(parts), wishes_(wishes), target_(target), log_(log), table_(open(0)), is_kept_(table_.width()) {
    if (table_.width() > max_sample_values + 1) {
      throw input_error("{} has {} columns, which is past the limit of {} values", table_.name(), table_.width(),
                        max_sample_values);
    }
    for (const auto& name : wishes.kept) is_kept_[table_.required(name, "data.keep")] = true;
    read([](const Row&, std::span<const std::size_t>) { return true; });
  }

  Layout layout() {
    Layout layout = wishes_.layout;
    auto inputs = table_.columns_without(wishes_.ignored);
    const auto label = layout.label.empty() ? guess_label(inputs) : table_.required(layout.label, "data.label");
    std::erase(inputs, label);
    layout.label = table_.name_of(label).empty() ? std::to_string(label + 1) : table_.name_of(label);
    layout.width = table_.width();
    layout.label_place = label;
    layout.has_numbers_as_labels = target_ == Target::number || profiles_[label].has_only_numbers();
    if (profiles_[label].missing() > 0) {
      read([&](const Row& row, auto places) { return !is_missing_label(row.cells[places[label]], layout); });
    }
    const bool has_one_input = inputs.size() == 1;
    std::erase_if(inputs, [&](std::size_t column) { return !is_input(column, has_one_input); });
    for (std::size_t column = 0; column < table_.width(); ++column) {
      if (std::ranges::binary_search(inputs, column)) continue;
      if (is_kept_[column])
        throw input_error("{}: data.keep has {}, which is the label, ignored or empty", table_.name(),
                          table_.describe(column));
      if (column != label && !table_.header().empty()) layout.left_out.push_back(table_.name_of(column));
    }
    add_columns(inputs, layout);
    return layout;
  }

  [[nodiscard]] std::size_t guess_label(std::span<const std::size_t> columns) const {
    std::vector<std::size_t> named;
    for (const auto& name : usual_labels(target_)) {
      if (const auto column = table_.find(name); column && std::ranges::count(columns, *column) > 0)
        named.push_back(*column);
    }
    auto fitting = target_ == Target::classes ? could_be_classes(columns) : named;
    // Tables often have an input called "class", as of a ticket.
    const bool is_weak =
        named.size() == 1 && folded(table_.name_of(named.front())) == "class" && named.front() != columns.back();
    if (is_weak && std::ranges::count(fitting, named.front()) == 0) fitting.insert(fitting.begin(), named.front());
    if (!named.empty() && !is_weak) fitting = named;
    const auto* what = target_ == Target::classes ? "labels" : "targets";
    if (fitting.size() != 1) {
      std::vector<std::string> names;
      std::ranges::transform(fitting, std::back_inserter(names), [&](auto column) { return table_.describe(column); });
      throw input_error("{}: it is not clear which column holds the {}{}; give its name, or its number from 1, as {}",
                        table_.name(), what, names.empty() ? "" : fmt::format(" (it could be {})", listed(names)),
                        wishes_.is_users() ? "data.label" : "--label");
    }
    note("{} is taken for the {}; data.label names another", table_.describe(fitting.front()), what);
    return fitting.front();
  }

 private:
  [[nodiscard]] Table open(std::size_t part) const { return {parts_[part], known_names(wishes_, target_)}; }

  template <class... Arguments>
  void note(fmt::format_string<Arguments...> text, Arguments&&... arguments) const {
    log_(Severity::info, table_.name() + ": " + fmt::format(text, std::forward<Arguments>(arguments)...));
  }

  // A further part may have the columns in another order.
  [[nodiscard]] std::vector<std::size_t> places_in(const Table& part) const {
    const bool goes_by_name = !part.header().empty() && !table_.header().empty();
    if ((!goes_by_name || part.is_columnar()) && part.width() != table_.width()) {
      throw input_error("{} has {} columns, but {} has {}", part.name(), part.width(), table_.name(), table_.width());
    }
    std::vector<std::size_t> places(table_.width());
    for (std::size_t column = 0; column < places.size(); ++column) {
      places[column] = goes_by_name ? part.locate(table_.name_of(column), column, table_.name()) : column;
    }
    return places;
  }

  void read(const std::function<bool(const Row&, std::span<const std::size_t>)>& counts) {
    profiles_.clear();
    for (std::size_t column = 0; column < table_.width(); ++column)
      profiles_.emplace_back(table_.name_of(column), is_kept_[column]);
    std::size_t rows = 0;
    for (std::size_t file = 0; file < parts_.size(); ++file) {
      Table part = open(file);
      const auto places = places_in(part);
      for (Row row; part.next(row);) {
        if (!counts(row, places)) continue;
        ++rows;
        for (std::size_t column = 0; column < places.size(); ++column)
          profiles_[column].add(row.cells[places[column]], file, row.line);
      }
    }
    const bool is_only_a_header =
        rows == 1 && table_.header().empty() && std::ranges::none_of(profiles_, &Profile::has_only_numbers);
    if (rows == 0 || is_only_a_header) throw input_error("{} holds no samples with labels", table_.name());
  }

  // Many different whole numbers count only at an end, and at the start only if no column holds texts.
  [[nodiscard]] std::vector<std::size_t> could_be_classes(std::span<const std::size_t> columns) const {
    std::vector<std::size_t> usable;
    std::ranges::copy_if(columns, std::back_inserter(usable), [&](std::size_t column) {
      const Kind kind = profiles_[column].kind();
      return !table_.numbers_rows(column) && kind != Kind::empty && kind != Kind::identifiers;
    });
    const auto is_text = [&](std::size_t column) { return profiles_[column].kind() == Kind::categories; };
    const bool has_texts = std::ranges::any_of(usable, is_text);
    std::vector<std::size_t> fitting;
    std::ranges::copy_if(usable, std::back_inserter(fitting), [&](std::size_t column) {
      const bool is_outer = column == usable.back() || (column == usable.front() && !has_texts);
      return is_text(column) || profiles_[column].has_codes() ||
             (is_outer && profiles_[column].has_only_whole_numbers());
    });
    return fitting;
  }

  [[nodiscard]] bool is_input(std::size_t column, bool is_only_one) const {
    const Profile& profile = profiles_[column];
    const Kind kind = profile.kind();
    if (table_.numbers_rows(column) && !is_kept_[column]) {
      log_(Severity::info, table_.note_on_numbers(column));
      return false;
    }
    if (kind == Kind::doubtful) {
      const Profile::Cell& cell = profile.first_text();
      throw input_error(
          "{}, row {}: {} holds {}, which is no number; correct it, or name the column in data.ignore, or for "
          "categories in data.keep",
          parts_[cell.file].name(), cell.line, table_.describe(column), cited(cell.text));
    }
    // Lasso chooses among its features by itself.
    const bool keeps_numbers =
        is_only_one || wishes_.layout.is_version_1 || wishes_.wants_image() || target_ == Target::number;
    if (kind == Kind::empty) note("{} is empty, and is left out", table_.describe(column));
    if (kind != Kind::identifiers || (profile.has_only_numbers() && keeps_numbers)) return kind != Kind::empty;
    note("{} holds identifiers or free text, and is left out; data.keep would keep it", table_.describe(column));
    return false;
  }

  void add_columns(std::span<const std::size_t> inputs, Layout& layout) const {
    std::vector<Range> ranges;
    std::vector<std::string> texts;
    std::vector<std::string> gaps;
    for (const auto place : inputs) {
      const Profile& profile = profiles_[place];
      Column column{.name = table_.name_of(place), .place = place, .marks_missing = profile.missing() > 0};
      if (profile.has_only_numbers()) {
        column.fill = profile.mean();
      } else {
        std::size_t rare = 0;
        std::tie(column.categories, rare) = profile.categories();
        texts.push_back(fmt::format("{} ({}{})", table_.describe(place), column.categories.size(),
                                    rare > 0 ? fmt::format(", and {} cells with rarer ones", rare) : ""));
      }
      if (column.marks_missing) gaps.push_back(fmt::format("{} ({})", table_.describe(place), profile.missing()));
      ranges.push_back(column.fill ? profile.range() : Range());
      ranges.resize(ranges.size() - 1 + column.values());
      layout.columns.push_back(std::move(column));
    }
    if (!wishes_.wants_image()) layout.offsets = offsets_for(ranges);
    if (!texts.empty()) note("texts become categories in {}", listed(texts));
    if (!gaps.empty()) note("missing cells are filled and marked in {}", listed(gaps));
  }

  std::span<const Entry> parts_;
  const Wishes& wishes_;
  Target target_;
  const LogSink& log_;
  Table table_;  // The first part, unread.
  std::vector<bool> is_kept_;
  std::vector<Profile> profiles_;
};

}  // namespace

bool is_missing_label(std::string_view cell, const Layout& layout) {
  if (layout.is_version_1) return cell.empty();
  return layout.has_numbers_as_labels ? is_missing_number(cell) : is_missing(cell);
}

KnownNames known_names(const Wishes& wishes, Target target) {
  const Layout& layout = wishes.layout;
  KnownNames names{.any = usual_labels(target)};
  names.any.push_back(layout.label);
  for (const Column& column : layout.columns) {
    if (!column.name.empty()) names.all.push_back(column.name);
  }
  if (!names.all.empty()) names.any.push_back(names.all.back());
  if (wishes.is_users() && !layout.label.empty() && !number_in(layout.label)) names.all.push_back(layout.label);
  std::set<std::string> wanted{folded(layout.label)};  // With the lists and structs that they are in.
  for (const auto& name : names.all) {
    for (auto end = name.size(); end > 0 && end != std::string::npos; end = name.find_last_of(".[", end - 1))
      wanted.insert(folded(name.substr(0, end)));
  }
  const bool wants_all = wishes.is_users() || names.all.empty();
  names.is_wanted = [wanted = std::move(wanted), wants_all, ignored = wishes.ignored](const std::string& name) {
    const auto is_it = [&](const std::string& other) { return folded(other) == folded(name); };
    return std::ranges::none_of(ignored, is_it) && (wants_all || wanted.contains(folded(name)));
  };
  return names;
}

Layout infer_layout(std::span<const Entry> parts, const Wishes& wishes, Target target, const LogSink& log) {
  return Survey(parts, wishes, target, log).layout();
}

std::size_t find_label(const Entry& file, const Wishes& wishes, std::span<const std::size_t> columns,
                       const LogSink& log) {
  return Survey({&file, 1}, wishes, Target::classes, log).guess_label(columns);
}

}  // namespace paceline::data

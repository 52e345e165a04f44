#include "data/readers/profile.hpp"

#include <fmt/format.h>

#include "data/readers/cells.hpp"
#include "data/readers/text.hpp"

namespace paceline::data {
namespace {

// With no more different texts, each is a category even if it occurs once; with fewer rows, nothing is an identifier.
constexpr std::size_t few = 20;
constexpr std::size_t max_codes = 32;
constexpr std::size_t max_categories = 1000;
constexpr std::size_t max_counted_texts = std::size_t{1} << 16;
constexpr std::size_t max_category_bytes = 1024;

// As are PassengerId and order_no, in any letter case.
bool is_named_as_id(std::string_view name) {
  const auto whole = lower(name);
  const std::string_view word =
      std::string_view(whole).substr(whole.find_last_not_of("abcdefghijklmnopqrstuvwxyz") + 1);
  constexpr std::array words{"idx", "index", "key", "no", "nr", "number", "row", "rownames"};
  constexpr std::array other_endings{"paid",   "valid", "bid",   "acid", "fluid",
                                     "liquid", "lipid", "solid", "grid", "humid"};
  const auto ends_it = [&](const char* ending) { return word.ends_with(ending); };
  return std::ranges::count(words, word) > 0 || (word.ends_with("id") && std::ranges::none_of(other_endings, ends_it));
}

// What follows a number, as in "39.1 mm"; or nothing.
std::string_view unit_of(std::string_view cell) {
  const auto end = cell.find_last_of("0123456789") + 1;
  return number_in_cell(cell.substr(0, end)) ? trimmed(cell.substr(end)) : "";
}

}  // namespace

Profile::Profile(std::string_view name, bool is_kept) : is_kept_(is_kept), may_be_ids_(is_named_as_id(name)) {}

void Profile::add(const std::string& cell, std::size_t file, std::size_t line) {
  if (is_missing(cell)) {
    ++empty_;
    return;
  }
  if (const auto value = number_in_cell(cell)) {
    if (is_kept_) add_category(cell);
    return add_number(*value);
  }
  add_category(cell);
  if (is_missing_number(cell)) {
    ++missing_if_numbers_;
    return;
  }
  if (texts_++ == 0) first_text_ = {cell, file, line};
  have_one_unit_ = have_one_unit_ && !unit_of(cell).empty() && unit_of(cell) == unit_of(first_text_.text);
  are_formatted_numbers_ = are_formatted_numbers_ && is_formatted_number(cell);
}

void Profile::add_number(double value) {
  are_whole_ = are_whole_ && std::floor(value) == value;
  if (are_few_) {
    auto code = std::ranges::find(codes_, value, &Code::value);
    if (code == codes_.end()) code = codes_.insert(code, {{filled()}, value});
    ++code->count;
    are_few_ = are_whole_ && codes_.size() <= max_codes;
    if (!are_few_) codes_ = std::vector<Code>();
  }
  may_be_ids_ = may_be_ids_ && are_whole_ && ids_.insert(value).second;
  if (numbers_++ == 0) origin_ = value;
  sum_ += value - origin_;
  range_.add(value);
}

void Profile::add_category(const std::string& cell) {
  if (cell.size() <= max_category_bytes) {
    auto key = category_key(cell);
    auto found = categories_.find(key);
    if (found == categories_.end() && categories_.size() < max_counted_texts) {
      found = categories_.try_emplace(std::move(key), Category{{filled()}, cell}).first;
    }
    if (found != categories_.end()) {
      ++found->second.count;
      return;
    }
  }
  ++uncounted_;
}

bool Profile::has_codes() const { return has_only_numbers() && codes_.size() > 1 && 2 * codes_.size() <= numbers_; }

// They count from 0 or 1 in any order, or are all different and have such a name.
bool Profile::numbers_rows() const {
  const auto count = static_cast<double>(numbers_);
  const bool counts = (range_.least == 0 || range_.least == 1) && range_.most - range_.least + 1 == count &&
                      sum_ + origin_ * count == (range_.least + range_.most) * count / 2;
  return are_whole_ && numbers_ > few && (counts || may_be_ids_);
}

std::pair<std::vector<std::string>, std::size_t> Profile::categories() const {
  std::vector<Category> all;
  for (const auto& [key, category] : categories_) all.push_back(category);
  for (const Code& code : is_kept_ ? std::span<const Code>() : codes_)
    all.push_back({{code.first, code.count}, fmt::format("{}", code.value + 0.0)});
  if (!is_kept_ && all.size() > few) std::erase_if(all, [](const Category& category) { return category.count == 1; });
  std::ranges::sort(all, [](const Category& one, const Category& other) {
    return std::pair(other.count, one.first) < std::pair(one.count, other.first);
  });
  if (!is_kept_ && all.size() > max_categories) all.resize(max_categories);
  std::ranges::sort(all, {}, &Category::first);
  std::pair result{std::vector<std::string>(), filled()};
  for (Category& category : all) {
    result.first.push_back(std::move(category.name));
    result.second -= category.count;
  }
  return result;
}

Profile::Kind Profile::kind() const {
  if (filled() == 0) return Kind::empty;
  if (has_only_numbers()) return !is_kept_ && numbers_rows() ? Kind::identifiers : Kind::numbers;
  if (is_kept_) return categories_.empty() ? Kind::identifiers : Kind::categories;
  const bool has_slips = numbers_ > 0 && (texts_ < 3 || 20 * texts_ < filled() || (!are_whole_ && texts_ < numbers_));
  if (has_slips || (texts_ > 0 && are_formatted_numbers_)) return Kind::doubtful;
  const auto different = categories_.size() + uncounted_;
  if (different > few && have_one_unit_) return Kind::doubtful;
  if (different > few && 2 * different > filled() - numbers_) return Kind::identifiers;
  if (!are_few_) return Kind::doubtful;
  return 2 * categories().second > filled() ? Kind::identifiers : Kind::categories;
}

}  // namespace paceline::data

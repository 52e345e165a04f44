#include "train/job/values.hpp"

#include <algorithm>
#include <sstream>

#include <fmt/ranges.h>

#include "base/errors.hpp"
#include "data/readers/text.hpp"
#include "train/job/nearest.hpp"

namespace paceline::train {
namespace {

using data::lower;
using data::trimmed;

class Assignment {
 public:
  Assignment(const Setting& setting, const toml::node& node) : setting_(setting), node_(node) {}

  void operator()(std::int64_t* target) const {
    const auto whole = node_.is_number() ? node_.value<std::int64_t>() : std::nullopt;
    if (!whole || !setting_.range.holds(static_cast<double>(*whole))) {
      throw wrong(fmt::format("a whole number from {:.0f} to {:.0f}", setting_.range.least, setting_.range.most));
    }
    *target = *whole;
  }

  // One item may stand without brackets.
  template <class Item>
  void operator()(std::vector<Item>* target) const {
    constexpr bool wants_texts = std::is_same_v<Item, std::string>;
    const auto* list = node_.as_array();
    if (list == nullptr && !node_.is_number() && !wants_texts) throw wrong("a list of whole numbers, such as [64, 32]");
    target->clear();
    if (list == nullptr) return (*this)(&target->emplace_back());
    for (const auto& item : *list) Assignment(setting_, item)(&target->emplace_back());
  }

  void operator()(double* target) const { *target = number(node_, "a number"); }
  template <class Value>
  void operator()(std::optional<Value>* target) const {
    (*this)(&target->emplace());
  }

  void operator()(std::array<double, 2>* target) const {
    const auto* pair = node_.as_array();
    if (pair == nullptr || pair->size() != 2) throw wrong("two numbers, such as [0.9, 0.999]");
    *target = {number((*pair)[0], "two numbers"), number((*pair)[1], "two numbers")};
  }

  void operator()(bool* target) const {
    if (!node_.is_boolean()) throw wrong("true or false");
    *target = node_.value_or(false);
  }

  void operator()(std::string* target) const {
    const bool is_number = node_.is_integer() && setting_.range.most > 0;
    const auto text = is_number ? shown(node_) : node_.value_or(std::string());
    const auto& choices = setting_.choices;
    if (choices.empty() || (setting_.may_be_path && text.find_first_of("/.") != std::string::npos)) {
      if (text.empty() || std::ranges::any_of(text, [](unsigned char letter) { return letter < ' '; })) {
        throw wrong("a string of one line, and not empty");
      }
      *target = text;
      return;
    }
    *target = lower(trimmed(text));
    if (std::ranges::count(choices, *target) == 0) {
      throw wrong(fmt::format("one of {}{}", fmt::join(choices, ", "),
                              setting_.may_be_path ? ", or a path such as ./split.csv" : ""),
                  suggestion(*target, choices));
    }
  }

 private:
  [[nodiscard]] double number(const toml::node& node, std::string_view kind) const {
    const Range& range = setting_.range;
    const auto value = node.is_number() ? node.value<double>() : std::nullopt;
    if (value && range.holds(*value)) return *value;
    throw wrong(fmt::format("{} {} {} {} {}", kind, range.without_least ? "above" : "from", range.least,
                            range.without_least ? "and up to" : "to", range.most));
  }

  [[nodiscard]] Error wrong(std::string_view wanted, std::string_view hint = "") const {
    return input_error("{} must be {}, not {}{}", setting_.key, wanted, shown(node_), hint);
  }

  const Setting& setting_;
  const toml::node& node_;
};

}  // namespace

std::string shown(const toml::node& node) {
  if (node.is_table()) return "a table";
  if (const auto* number = node.as_floating_point()) return fmt::format("{}", number->get());
  std::ostringstream text;
  text << toml::toml_formatter(node, toml::format_flags::allow_unicode_strings);
  auto result = text.str();
  std::ranges::replace(result, '\n', ' ');
  return result;
}

std::string suggestion(std::string_view word, std::span<const std::string_view> candidates) {
  const auto guess = nearest(word, candidates);
  return guess.empty() ? "" : fmt::format("; did you mean {}?", guess);
}

void set_value(const Setting& setting, const toml::node& node) { std::visit(Assignment(setting, node), setting.value); }

toml::table parse_value(const Setting& setting, std::string_view text) {
  const bool wants_text = std::holds_alternative<std::string*>(setting.value);
  try {
    const auto value = wants_text ? std::string(text) : (text.starts_with('.') ? "0" : "") + lower(text);
    toml::table parsed = toml::parse("value = " + value);
    if (parsed.size() == 1 && (!wants_text || parsed["value"].is_string())) return parsed;
  } catch (const toml::parse_error&) {  // NOLINT(bugprone-empty-catch): it is a string, then.
  }
  return toml::table{{"value", text}};
}

}  // namespace paceline::train

#include "train/job/job_file.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>
#include <sstream>

#include <fmt/ranges.h>
#include <toml++/toml.h>

#include "base/errors.hpp"
#include "data/readers/lines.hpp"
#include "data/readers/text.hpp"
#include "train/job/nearest.hpp"
#include "train/job/settings.hpp"

namespace paceline::train {
namespace {

using data::lower;
using data::trimmed;

constexpr std::int64_t job_version = 1;
constexpr std::size_t max_stages = 64;
constexpr std::size_t max_file_bytes = std::size_t{1} << 20;
// This also bounds how deep a dotted key can nest.
constexpr std::size_t max_line_kib = 8;

std::string read_text_file(const std::filesystem::path& path) {
  data::Lines lines({path}, max_line_kib);
  std::string text;
  for (std::string line; lines.next(line);) {
    text += line + '\n';
    if (text.size() > max_file_bytes) throw input_error("{} is larger than the limit of 1 MiB", path.string());
  }
  return text;
}

std::string_view section_of(std::string_view key) { return key.substr(0, key.find('.')); }

// On one line, as TOML writes it.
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

// Gives one setting its value. Errors lack only the place.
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
  void operator()(std::optional<double>* target) const { *target = number(node_, "a number"); }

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

class Loader {
 public:
  explicit Loader(Job& job) : settings_(settings_of(job)) {}

  void read_file(const std::filesystem::path& file) {
    const auto text = read_text_file(file);
    try {
      const toml::table root = toml::parse(text);
      if (root.empty()) throw input_error("it holds no settings");
      read_table(root, "");
    } catch (const toml::parse_error& error) {
      throw input_error("{}:{}: {}", file.string(), error.source().begin.line, error.description());
    } catch (const Error& error) {
      throw input_error("{}:{}: {}", file.string(), line_, error.what());
    }
  }

  void read_override(std::string_view text) {
    try {
      const auto equals = text.find('=');
      if (equals == std::string_view::npos) throw input_error("write KEY=VALUE, as in train.epochs=2");
      const auto key = lower(trimmed(text.substr(0, equals)));
      const auto value = trimmed(text.substr(equals + 1));
      if (key.starts_with("stage.")) return override_stage(key, value);
      const Setting& setting = find(key);
      std::visit(Assignment(setting, *parse_value(setting, value).get("value")), setting.value);
    } catch (const Error& error) {
      throw input_error("--set {}: {}", text, error.what());
    }
  }

  // Once [consistency] is final.
  [[nodiscard]] std::vector<Job::Mode> stages(const Job::Mode& base) const {
    std::vector<Job::Mode> modes(stages_.size(), base);
    for (std::size_t stage = 0; stage < modes.size(); ++stage) {
      for (const auto& [key, node] : stages_[stage]) assign(modes[stage], std::string(key.str()), node);
    }
    return modes;
  }

 private:
  void assign(Job::Mode& mode, const std::string& name, const toml::node& node) const {
    const auto settings = settings_of(mode);
    const auto setting = std::ranges::find(settings, find("consistency." + name).key, &Setting::key);
    std::visit(Assignment(*setting, node), setting->value);
  }

  void set_in_stage(toml::table& stage, const std::string& name, const toml::node& node) const {
    Job::Mode only_to_check;
    assign(only_to_check, name, node);
    stage.insert_or_assign(name, node);
  }

  toml::table& add_stage() {
    if (stages_.size() == max_stages) throw input_error("a job has at most {} stages", max_stages);
    return stages_.emplace_back();
  }

  void read_stages(const toml::node& node) {
    if (!node.is_array_of_tables() || !stages_.empty()) throw input_error("write each stage under a line [[stage]]");
    for (const auto& written : *node.as_array()) {
      toml::table& stage = add_stage();
      for (const auto& [name, value] : *written.as_table()) {
        line_ = value.source().begin.line;
        if (stage.contains(lower(name.str()))) {
          throw input_error("{} is set twice, in different letter case", name.str());
        }
        set_in_stage(stage, lower(name.str()), value);
      }
    }
  }

  void override_stage(std::string_view key, std::string_view value) {
    key.remove_prefix(key.find('.') + 1);
    std::size_t number = 0;
    const char* rest = std::from_chars(key.begin(), key.end(), number).ptr;
    if (number < 1 || number > stages_.size() + 1 || rest == key.end() || *rest != '.') {
      throw input_error("write stage.N.KEY, with N from 1 to {}", stages_.size() + 1);
    }
    const std::string name(rest + 1, key.end());
    const toml::table parsed = parse_value(find("consistency." + name), value);
    set_in_stage(number > stages_.size() ? add_stage() : stages_[number - 1], name, *parsed.get("value"));
  }

  void read_table(const toml::table& table, const std::string& prefix) {  // NOLINT(misc-no-recursion): two levels.
    for (const auto& [name, node] : table) {
      line_ = node.source().begin.line;
      const auto key = prefix + lower(name.str());
      if (key == "version") {
        require_version(node);
      } else if (key == "stage") {
        read_stages(node);
      } else if (prefix.empty() && node.is_table()) {
        if (node.as_table()->empty()) require_section(key);
        read_table(*node.as_table(), key + ".");
      } else {
        const Setting& setting = find(key);
        if (!seen_.insert(key).second) throw input_error("{} is set twice, in different letter case", key);
        std::visit(Assignment(setting, node), setting.value);
      }
    }
  }

  static void require_version(const toml::node& node) {
    if (node.value<std::int64_t>() == job_version) return;
    throw input_error("this Paceline reads job files of version {}, not {}; upgrade it", job_version, shown(node));
  }

  void require_section(std::string_view section) const {
    std::vector<std::string_view> sections;
    for (const Setting& setting : settings_) {
      if (sections.empty() || sections.back() != section_of(setting.key)) sections.push_back(section_of(setting.key));
    }
    if (std::ranges::count(sections, section) > 0) return;
    const auto hint = suggestion(section, sections);
    throw input_error("there is no section [{}]{}", section,
                      hint.empty() ? fmt::format("; there are {}", fmt::join(sections, ", ")) : hint);
  }

  [[nodiscard]] const Setting& find(const std::string& key) const {
    std::vector<std::string_view> keys;
    std::vector<std::string_view> siblings;
    for (const Setting& setting : settings_) {
      if (setting.key == key) return setting;
      keys.push_back(setting.key);
      if (section_of(setting.key) == section_of(key)) siblings.push_back(setting.key.substr(setting.key.find('.') + 1));
    }
    auto hint = suggestion(key, keys);
    if (hint.empty()) {
      require_section(section_of(key));
      hint = fmt::format("; [{}] has {}", section_of(key), fmt::join(siblings, ", "));
    }
    throw input_error("there is no setting {}{}", key, hint);
  }

  // A string needs no quotes, and what is no TOML value is passed on as a string, to be refused by its setting.
  static toml::table parse_value(const Setting& setting, std::string_view text) {
    const bool wants_text = std::holds_alternative<std::string*>(setting.value);
    try {
      const auto value = wants_text ? std::string(text) : (text.starts_with('.') ? "0" : "") + lower(text);
      toml::table parsed = toml::parse("value = " + value);
      if (parsed.size() == 1 && (!wants_text || parsed["value"].is_string())) return parsed;
    } catch (const toml::parse_error&) {  // NOLINT(bugprone-empty-catch): it is a string, then.
    }
    return toml::table{{"value", text}};
  }

  std::vector<Setting> settings_;
  std::vector<toml::table> stages_;
  std::set<std::string> seen_;
  std::size_t line_ = 1;
};

struct ValueText {
  std::string operator()(const std::string* text) const { return text->empty() ? "" : shown(toml::value(*text)); }
  std::string operator()(const std::optional<double>* value) const { return *value ? fmt::format("{}", **value) : ""; }
  std::string operator()(const std::array<double, 2>* pair) const {
    return fmt::format("[{}]", fmt::join(*pair, ", "));
  }
  std::string operator()(const std::vector<std::int64_t>* list) const {
    return fmt::format("[{}]", fmt::join(*list, ", "));
  }
  std::string operator()(const std::vector<std::string>* list) const {
    std::string items;
    for (const auto& item : *list) items += fmt::format("\n  {},", (*this)(&item));  // One line could be too long.
    return fmt::format("[{}{}]", items, items.empty() ? "" : "\n");
  }
  std::string operator()(const bool* value) const { return fmt::format("{}", *value); }
  std::string operator()(const double* value) const { return fmt::format("{}", *value); }
  std::string operator()(const std::int64_t* value) const { return fmt::format("{}", *value); }
};

std::string line_of(const Setting& setting) {
  const auto value = std::visit(ValueText(), setting.value);
  return value.empty() ? "" : fmt::format("{} = {}\n", setting.key.substr(setting.key.find('.') + 1), value);
}

}  // namespace

Job load_job(const std::filesystem::path& file, std::span<const std::string> overrides,
             std::optional<std::uint32_t> workers) {
  Job job;
  Loader loader(job);
  if (!file.empty()) loader.read_file(file);
  for (std::string* path : {&job.data.path, &job.data.test}) {
    std::error_code absent;
    const auto beside = file.parent_path() / *path;
    if (!path->empty() && !std::filesystem::exists(*path, absent) && std::filesystem::exists(beside, absent))
      *path = beside;
  }
  for (const auto& text : overrides) loader.read_override(text);
  if (workers) job.cluster.workers = *workers;
  job.stages = loader.stages(job.consistency);
  complete(job);
  return job;
}

std::string job_text(Job job) {
  auto text = fmt::format("version = {}\n", job_version);
  std::string_view section;
  for (const Setting& setting : settings_of(job)) {
    if (section != section_of(setting.key)) text += fmt::format("\n[{}]\n", section_of(setting.key));
    section = section_of(setting.key);
    text += line_of(setting);
  }
  for (Job::Mode& stage : job.stages) {
    text += "\n[[stage]]\n";
    const auto own = settings_of(stage);
    const auto shared = settings_of(job.consistency);
    for (std::size_t at = 0; at < own.size(); ++at) {
      if (line_of(own[at]) != line_of(shared[at])) text += line_of(own[at]);
    }
  }
  return text;
}

}  // namespace paceline::train

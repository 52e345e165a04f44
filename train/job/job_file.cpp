#include "train/job/job_file.hpp"

#include <algorithm>
#include <charconv>
#include <set>

#include <fmt/ranges.h>

#include "base/errors.hpp"
#include "data/readers/lines.hpp"
#include "data/readers/text.hpp"
#include "train/job/values.hpp"

namespace paceline::train {
namespace {

using data::lower;
using data::trimmed;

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
      set_value(setting, *parse_value(setting, value).get("value"));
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
    set_value(*setting, node);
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
        set_value(setting, node);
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

  std::vector<Setting> settings_;
  std::vector<toml::table> stages_;
  std::set<std::string> seen_;
  std::size_t line_ = 1;
};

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

}  // namespace paceline::train

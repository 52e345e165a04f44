#include <fmt/ranges.h>

#include "train/job/job_file.hpp"
#include "train/job/values.hpp"

namespace paceline::train {
namespace {

struct ValueText {
  std::string operator()(const std::string* text) const { return text->empty() ? "" : shown(toml::value(*text)); }
  template <class Value>
  std::string operator()(const std::optional<Value>* value) const {
    return *value ? fmt::format("{}", **value) : "";
  }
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

std::string job_text(Job job) {
  auto text = fmt::format("version = {}\n", job_version);
  std::string_view section;
  for (const Setting& setting : settings_of(job)) {
    if (line_of(setting).empty()) continue;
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

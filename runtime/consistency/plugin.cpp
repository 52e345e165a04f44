#include <dlfcn.h>

#include <algorithm>
#include <sstream>

#include "base/errors.hpp"
#include "runtime/consistency/scheduler.hpp"

namespace paceline {
namespace {

PolicySettings settings_in(std::string text) {
  std::ranges::replace(text, ',', ' ');
  PolicySettings settings;
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    const auto equals = word.find('=');
    if (equals == 0 || equals == std::string::npos) {
      throw input_error("its setting '{}' is not of the form NAME=VALUE, with no space beside the sign", word);
    }
    settings[word.substr(0, equals)] = word.substr(equals + 1);
  }
  return settings;
}

}  // namespace

static_assert(std::is_trivially_copyable_v<Consistency>);

Plugin::Plugin(std::string_view file_name, std::string_view settings)
    : name_bytes_(file_name.size()), settings_bytes_(settings.size()) {
  if (name_bytes_ + settings_bytes_ > text_.size()) {
    throw input_error("a plugin's file name and settings have at most {} bytes", text_.size());
  }
  std::ranges::copy(settings, std::ranges::copy(file_name, text_.begin()).out);
}

// The library is never unloaded, since its objects point into it.
std::unique_ptr<Policy> make_policy(const Consistency& consistency, std::span<const std::filesystem::path> allowed) {
  if (!consistency.plugin) return nullptr;
  const auto name = consistency.plugin->file_name();
  const auto file = std::ranges::find_if(allowed, [&](const auto& path) { return path.filename() == name; });
  if (file == allowed.end()) {
    throw input_error("the plugin {} was not given to the shard; name it in --plugin or Options::plugins", name);
  }
  void* library = ::dlopen(std::filesystem::absolute(*file).c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? ::dlsym(library, "paceline_policy_1") : nullptr;
  if (entry == nullptr) throw input_error("the plugin {} does not load: {}", name, ::dlerror());
  try {
    std::unique_ptr<Policy> policy(reinterpret_cast<decltype(&paceline_policy_1)>(entry)(
        settings_in(std::string(consistency.plugin->settings()))));
    if (!policy) throw Error("it returned no policy");
    return policy;
  } catch (const std::exception& error) {
    throw input_error("the plugin {} does not start: {}", name, error.what());
  }
}

}  // namespace paceline

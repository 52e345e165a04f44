#include "base/module.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <sstream>
#include <vector>

#include "base/errors.hpp"
#include "base/system.hpp"

namespace paceline {
namespace {

const char* chosen_folders() {
  const char* chosen = std::getenv("PACELINE_MODULE_DIR");
  return chosen != nullptr && *chosen != '\0' ? chosen : nullptr;
}

std::vector<std::filesystem::path> module_folders() {
  if (const char* chosen = chosen_folders()) {
    std::vector<std::filesystem::path> folders;
    std::istringstream list(chosen);
    for (std::string folder; std::getline(list, folder, ':');) folders.emplace_back(folder);
    return folders;
  }
  // A shared library that we are part of may bring its own, as the Python package does.
  if (Dl_info library{}; ::dladdr(reinterpret_cast<void*>(&module_folders), &library) != 0) {
    const std::filesystem::path file = library.dli_fname;
    std::error_code absent;
    if (file.extension() == ".so" && std::filesystem::is_directory(file.parent_path() / "modules", absent)) {
      return {file.parent_path() / "modules"};
    }
  }
  const auto program = own_program();
  if (program.empty()) return {};
  return {program.parent_path().parent_path() / "lib" / "paceline"};
}

}  // namespace

void* load_module(const std::string& name, const char* entry) {
  const auto file = fmt::format("libpaceline_{}.so", name);
  const auto folders = module_folders();
  const auto found = std::ranges::find_if(folders, [&](const auto& folder) {
    std::error_code absent;
    return !folder.empty() && std::filesystem::exists(folder / file, absent);
  });
  const auto absence = fmt::format("{} is not in {}", file, folders.empty() ? "reach" : folders.front().string());
  if (found == folders.end() && chosen_folders() != nullptr) throw input_error("{}", absence);
  // The package config puts the installed modules in a program's run path.
  void* module = dlopen(found != folders.end() ? (*found / file).c_str() : file.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* symbol = module != nullptr ? dlsym(module, entry) : nullptr;
  if (symbol != nullptr) return symbol;
  const std::string cause = dlerror();
  if (found == folders.end() && cause.starts_with(file)) throw input_error("{}", absence);
  throw input_error("{} does not load: {}", file, cause);
}

}  // namespace paceline

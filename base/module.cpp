#include "base/module.hpp"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <sstream>
#include <vector>

#include "base/errors.hpp"

namespace paceline {
namespace {

std::vector<std::filesystem::path> module_folders() {
  if (const char* chosen = std::getenv("PACELINE_MODULE_DIR"); chosen != nullptr && *chosen != '\0') {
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
  std::error_code unknown;
  const auto program = std::filesystem::read_symlink("/proc/self/exe", unknown);
  if (unknown) return {PACELINE_BUILT_MODULES};
  return {program.parent_path().parent_path() / "lib" / "paceline", PACELINE_BUILT_MODULES};
}

}  // namespace

void* load_module(const std::string& name, const char* entry) {
  const auto file = fmt::format("libpaceline_{}.so", name);
  const auto folders = module_folders();
  for (const auto& folder : folders) {
    std::error_code absent;
    if (folder.empty() || !std::filesystem::exists(folder / file, absent)) continue;
    void* module = dlopen((folder / file).c_str(), RTLD_NOW | RTLD_LOCAL);
    void* symbol = module != nullptr ? dlsym(module, entry) : nullptr;
    if (symbol == nullptr) throw input_error("{} does not load: {}", file, dlerror());
    return symbol;
  }
  throw input_error("{} is not in {}", file, folders.front().string());
}

}  // namespace paceline

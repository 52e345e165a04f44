#include "models/nvidia_libraries.hpp"

#include <dlfcn.h>
#include <glob.h>

#include <cstdlib>
#include <filesystem>
#include <sstream>

#include "base/errors.hpp"
#include "base/module.hpp"

namespace paceline::models {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// So that glob takes it as it stands.
std::string escaped(const std::string& path) {
  std::string result;
  for (const char letter : path) result += letter == '/' ? std::string("/") : std::string{'\\', letter};
  return result;
}

// Folders that have a lib/. Each on the PATH stands for one, which covers a Python that was never activated.
std::vector<std::string> prefix_patterns() {
  std::vector<std::filesystem::path> prefixes{variable("CUDA_HOME"), variable("VIRTUAL_ENV"), variable("CONDA_PREFIX")};
  std::istringstream path(variable("PATH"));
  for (std::string folder; std::getline(path, folder, ':');) prefixes.push_back(std::filesystem::path(folder) / "..");
  prefixes.push_back(std::filesystem::path(variable("HOME")) / ".local");
  std::vector<std::string> patterns;
  for (const auto& prefix : prefixes) {
    if (prefix.is_absolute()) patterns.push_back(escaped(prefix));
  }
  patterns.insert(patterns.end(), {"/usr/local/cuda*", "/usr/local", "/usr", "/opt/*"});
  return patterns;
}

// A library that is loaded already satisfies the module, wherever it lies. Each finds its own parts beside itself.
void preload(const char* library) {
  if (::dlopen(library, RTLD_NOW | RTLD_LOCAL) != nullptr) return;
  for (const auto& prefix : prefix_patterns()) {
    for (const char* folder : {"lib", "lib64", "lib*/python3*/*-packages/nvidia/*/lib"}) {
      glob_t found{};
      const bool loaded = ::glob(fmt::format("{}/{}/{}", prefix, folder, library).c_str(), 0, nullptr, &found) == 0 &&
                          ::dlopen(found.gl_pathv[0], RTLD_NOW | RTLD_LOCAL) != nullptr;
      ::globfree(&found);
      if (loaded) return;
    }
  }
}

GpuBackendEntry* load() { return reinterpret_cast<GpuBackendEntry*>(load_module("cudnn", gpu_backend_entry)); }

}  // namespace

GpuBackendEntry* load_gpu_layers() {
  try {
    return load();
  } catch (const Error&) {
    for (const char* library : {PACELINE_CUBLAS_LIBRARY, "libcudnn.so.9"}) preload(library);
  }
  try {
    return load();
  } catch (const Error& error) {
    throw input_error("{}; the models need it built with cuDNN 9 and cuBLAS, and their folders in LD_LIBRARY_PATH",
                      error.what());
  }
}

}  // namespace paceline::models

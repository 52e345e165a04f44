#include <sys/mman.h>

#include <paceline/checkpoint.hpp>

#include "transport/file.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  using namespace paceline;
  const auto file = File::opened(::memfd_create("input", 0), "make a file");
  check(::write(file.get(), bytes, size) == static_cast<ssize_t>(size), "memory takes the input");
  try {
    (void)read_checkpoint(fmt::format("/proc/self/fd/{}", file.get()));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a refusal is the right answer to most inputs.
  }
  return 0;
}

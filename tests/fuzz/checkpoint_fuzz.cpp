#include <paceline/checkpoint.hpp>

#include "tests/fuzz/input_file.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  paceline::test::read_as_file(bytes, size, [](const std::string& path) { return paceline::read_checkpoint(path); });
  return 0;
}

#pragma once

#include <sys/mman.h>

#include <paceline/error.hpp>

#include "transport/file.hpp"

namespace paceline::test {

/// Calls `read` with the path of a file that holds the input. A refusal is the right answer to most.
template <class Read>
void read_as_file(const std::uint8_t* bytes, std::size_t size, Read read) {
  const auto file = File::opened(::memfd_create("input", 0), "make a file");
  check(::write(file.get(), bytes, size) == static_cast<ssize_t>(size), "memory takes the input");
  try {
    (void)read(fmt::format("/proc/self/fd/{}", file.get()));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace paceline::test

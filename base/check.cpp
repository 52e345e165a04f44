#include <cstdio>
#include <cstdlib>

#include "base/errors.hpp"

namespace paceline {

void abort_on_bug(const char* claim, const char* file, int line) {
  fmt::print(stderr, "paceline has a bug: {}:{} expected that {}\n", file, line, claim);
  std::abort();
}

}  // namespace paceline

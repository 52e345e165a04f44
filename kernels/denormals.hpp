#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace paceline {

/// While it lives, this thread takes numbers under 1.2e-38 as zero. The momentum of a dead unit decays through that
/// range, where many x86 processors are a hundred times slower.
class FlushDenormals {
 public:
#if defined(__x86_64__)
  FlushDenormals() : before_(_mm_getcsr()) { _mm_setcsr(before_ | flush_results | flush_operands); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;
  ~FlushDenormals() { _mm_setcsr(before_); }

 private:
  static constexpr unsigned flush_results = 0x8000;
  static constexpr unsigned flush_operands = 0x0040;
  unsigned before_;
#endif
};

}  // namespace paceline

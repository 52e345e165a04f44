#pragma once

#include <unicode/errorcode.h>

#include "base/errors.hpp"

namespace paceline::data {

/// For ICU's calls that no input can make fail.
struct IcuStatus : icu::ErrorCode {
  void require_success() const {
    if (isFailure() != 0) throw running_error("the text library ICU failed: {}", errorName());
  }
};

}  // namespace paceline::data

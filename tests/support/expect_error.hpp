#pragma once

#include <string>

#include <gmock/gmock.h>
#include <paceline/error.hpp>

namespace paceline::test {

using testing::AllOf;
using testing::HasSubstr;

/// The message of the Error that `action` throws.
template <class Action>
std::string error_of(Action action) {
  try {
    (void)action();
  } catch (const Error& error) {
    return error.what();
  }
  return "(no error)";
}

}  // namespace paceline::test

#pragma once

#include <rapidcheck.h>

#include <sstream>

#include <gtest/gtest.h>

namespace paceline::test {

/// Checks a RapidCheck property from a fixed seed, and reports the smallest case that breaks it.
template <class Property>
void expect_property(Property property, int cases = 200) {
  rc::detail::TestParams settings;
  settings.seed = 1;
  settings.maxSuccess = cases;
  const auto result = rc::detail::checkTestable(property, rc::detail::TestMetadata{}, settings);
  std::ostringstream report;
  rc::detail::printResultMessage(result, report);
  EXPECT_TRUE(result.template is<rc::detail::SuccessResult>()) << report.str();
}

}  // namespace paceline::test

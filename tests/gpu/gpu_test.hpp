#pragma once

#include <cstdlib>

#include <gtest/gtest.h>

#include "kernels/gpu.hpp"

namespace paceline::test {

/// Skips where there is no GPU, unless PACELINE_NEEDS_GPU is set. CTest runs each such test on the strict GPU too.
class GpuTest : public testing::Test {
 protected:
  void SetUp() override {
    try {
      device = gpus().open(0);
    } catch (const Error& error) {
      ASSERT_EQ(std::getenv("PACELINE_NEEDS_GPU"), nullptr) << error.what();
      GTEST_SKIP() << error.what();
    }
  }

  std::shared_ptr<GpuDevice> device;
};

}  // namespace paceline::test

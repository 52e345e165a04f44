#include "models/device_choice.hpp"
#include "models/gpu_checks.hpp"
#include "tests/gpu/gpu_test.hpp"

namespace paceline::test {
namespace {

using models::Precision;
using GpuLayers = GpuTest;

void expect_passed(const std::vector<models::Check>& checks, std::size_t count) {
  EXPECT_EQ(checks.size(), count);
  for (const auto& check : checks) EXPECT_TRUE(check.passed()) << check.name << ": " << check.error << check.failure;
}

TEST_F(GpuLayers, OurKernelsAgreeWithTheHost) {
  expect_passed(models::check_kernels(*models::gpu_backend(0, Precision::fp32)), 8);
}

TEST_F(GpuLayers, EachAgreesWithTheCpusInBothPrecisions) {
  for (const auto precision : {Precision::fp32, Precision::tf32}) {
    expect_passed(models::check_layers(*models::gpu_backend(0, precision), precision), 38);
  }
}

TEST_F(GpuLayers, EachNetworkAgreesWithTheCpus) {
  expect_passed(models::check_networks(*models::gpu_backend(0, Precision::fp32)), 3);
}

}  // namespace
}  // namespace paceline::test

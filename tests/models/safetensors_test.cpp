#include "models/safetensors.hpp"

#include <gtest/gtest.h>

#include "tests/support/scratch.hpp"

namespace paceline::test {
namespace {

TEST(Safetensors, WritesTheStoredSampleButForItsVersion) {
  const std::vector<float> weight{1, 2, 3, -4, 5.5F, 6};
  const std::vector<float> bias{0.25F, -1};
  const std::vector<models::SavedTensor> tensors{{"fc1.weight", {2, 3}, weight}, {"fc1.bias", {2}, bias}};
  std::ostringstream file;
  models::write_safetensors(file, tensors, {{"input_mean", "0.5"}, {"input_std", "0.25"}});
  const auto sample = in_source("tests/samples/model-v1.safetensors");
  auto expected = read_file(sample);
  expected.replace(expected.find(R"("1"})"), 3, R"("2")");
  EXPECT_EQ(file.str(), expected);
  EXPECT_EQ(models::read_safetensors(sample).tensors.at("fc1.weight").values, weight);
}

}  // namespace
}  // namespace paceline::test

#include "train/saved_model.hpp"

#include <cmath>

#include "tests/data/made_samples.hpp"
#include "tests/support/expect_error.hpp"
#include "tests/support/scratch.hpp"

namespace paceline::test {
namespace {

using testing::ElementsAre;
using Metadata = std::map<std::string, std::string>;

// Its logits are its inputs.
std::string model_with(const Metadata& metadata) {
  const std::vector<float> weight{1, 0, 0, 1};
  const std::vector<float> bias{0, 0};
  const std::vector<models::SavedTensor> tensors{{"fc1.weight", {2, 2}, weight}, {"fc1.bias", {2}, bias}};
  std::ostringstream file;
  models::write_safetensors(file, tensors, metadata);
  return file.str();
}

Metadata of_a_table() {
  return train::metadata_of("mlp",
                            {{data::Shape{.channels = 2}, {"x", "y"}, "kind"}, {1, {10, 20}, {2, 4}}, {"cat", "dog"}});
}

TEST(SavedModel, TheStoredSampleIsWhatIsWrittenAndPredicts) {
  const auto sample = in_source("tests/samples/table-model-v1.safetensors");
  EXPECT_EQ(model_with(of_a_table()), read_file(sample));
  const train::SavedModel model(sample);
  EXPECT_EQ(train::metadata_of("mlp", model.schema()), of_a_table());
  std::vector<train::Prediction> found;
  model.predict(*models::cpu_backend(1), data::samples_of<float>({14, 20, 10, 24}, {.channels = 2}, {0, 0}),
                [&](std::size_t, train::Prediction prediction) { found.push_back(prediction); });
  ASSERT_EQ(found.size(), 2U);
  EXPECT_EQ(found[0].label, 0U);
  EXPECT_FLOAT_EQ(found[0].probability, 1 / (1 + std::exp(-2.0F)));
  EXPECT_EQ(found[1].label, 1U);
  EXPECT_FLOAT_EQ(found[1].loss, std::log(1 + std::exp(1.0F)));
}

TEST(SavedModel, WithoutNamesOrAScaleItIsOfNumberedImages) {
  Scratch scratch;
  const train::SavedModel model(scratch.write(
      "model",
      model_with({{"model", "mlp"}, {"input_shape", "[1, 1, 2]"}, {"input_mean", "0.5"}, {"input_std", "0.25"}})));
  EXPECT_THAT(model.schema().classes, ElementsAre("0", "1"));
  EXPECT_EQ(model.schema().normalisation.scale, 255);
}

TEST(SavedModel, DamageIsNamed) {
  Scratch scratch;
  const auto error_in = [&](const std::string& bytes) {
    return error_of([&] { return train::SavedModel(scratch.write("model", bytes)); });
  };
  const auto whole = model_with(of_a_table());
  for (std::size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THAT(error_in(whole.substr(0, size)), HasSubstr("model is truncated")) << size;
  }
  for (const auto& [key, value, words] :
       std::vector<std::array<const char*, 3>>{{"classes", "[\"cat\"]", "names 1 classes, but has 2"},
                                               {"input_mean", "[1]", "does not fit its 2 channels"},
                                               {"input_std", "x", "metadata is damaged"},
                                               {"input_shape", "[2, 1, 2]", "fc1.weight is missing, or does not fit"},
                                               {"input_shape", "[2, 4294967296, 4294967296]", "past the limits"},
                                               {"model", "vit", "has no model 'vit'"}}) {
    auto metadata = of_a_table();
    metadata[key] = value;
    EXPECT_THAT(error_in(model_with(metadata)), HasSubstr(words));
  }
}

}  // namespace
}  // namespace paceline::test

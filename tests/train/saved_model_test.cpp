#include "train/saved_model.hpp"

#include <cmath>

#include "tests/data/loading.hpp"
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
  const data::Layout layout{.shape = data::Shape{.channels = 2},
                            .columns = {{"x", 0, {}, 1'700'000'010}, {"y", 3, {"yes"}}},
                            .label = "kind",
                            .offsets = {1'700'000'000, 0},
                            .width = 4,
                            .label_place = 1,
                            .left_out = {"name"}};
  return train::metadata_of("mlp", {layout, {1, {10, 20}, {2, 4}}, {"cat", "dog"}});
}

TEST(SavedModel, TheStoredSampleIsWhatIsWritten) {
  const auto sample = in_source("tests/samples/table-model-v2.safetensors");
  EXPECT_EQ(model_with(of_a_table()), read_file(sample));
  EXPECT_EQ(train::metadata_of("mlp", train::SavedModel(sample).schema()), of_a_table());
  EXPECT_EQ(of_a_table()["input_mean"], "[1700000010.0,20.0]");
}

TEST(SavedModel, TheSampleOfVersion1ReadsTablesAndPredicts) {
  const train::SavedModel model(in_source("tests/samples/table-model-v1.safetensors"));
  Scratch scratch;
  const auto examples = data::load_examples(scratch.write("new.csv", "kind,y,x\ndog,1,2\ncat,,3\n"), model.schema(),
                                            true, [](Severity, std::string_view) {});
  EXPECT_THAT(values_of(examples.samples), ElementsAre(2, 1, 3, 20));
  EXPECT_THAT(examples.samples.labels, ElementsAre(1, 0));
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
  for (const auto& [key, value, words] : std::vector<std::array<const char*, 3>>{
           {"classes", "[\"cat\"]", "names 1 classes, but has 2"},
           {"input_mean", "[1]", "does not fit its 2 channels"},
           {"input_std", "x", "metadata is damaged"},
           {"input_shape", "[2, 1, 2]", "do not fit its input_shape"},
           {"layout", R"({"label":"","shape":[1,1,2],"offsets":[1]})", "its layout does not fit"},
           {"input_shape", "[2, 4294967296, 4294967296]", "past the limits"},
           {"model", "vit", "has no model 'vit'"}}) {
    auto metadata = of_a_table();
    metadata[key] = value;
    EXPECT_THAT(error_in(model_with(metadata)), HasSubstr(words));
  }
  auto wider = of_a_table();
  wider.erase("layout");
  wider.erase("columns");
  wider["input_shape"] = "[2, 1, 2]";
  EXPECT_THAT(error_in(model_with(wider)), HasSubstr("fc1.weight is missing, or does not fit"));
}

}  // namespace
}  // namespace paceline::test

#include "models/gpu_checks.hpp"

#include <cmath>

#include <gmock/gmock.h>

namespace paceline::models {
namespace {

// Its 1×1 convolutions get the wrong input gradient, and it has no average pooling.
class FaultyBackend final : public Backend {
 public:
  Device& device() override { return cpu_->device(); }
  Stream& stream() override { return cpu_->stream(); }
  [[nodiscard]] std::string description() const override { return "faulty"; }
  [[nodiscard]] std::size_t fusable(std::span<const LayerSpec> /*layers*/, bool /*needs*/) const override { return 1; }

  std::unique_ptr<Layer> make_layer(std::span<const LayerSpec> layers, std::size_t batch,
                                    const LayerMemory& memory) override {
    if (layers.front().kind == LayerSpec::Kind::average_pool) throw Error("not supported");
    LayerMemory wrong = memory;
    if (layers.front().window == 1) wrong.input_gradient = nullptr;
    return cpu_->make_layer(layers, batch, wrong);
  }

 private:
  std::unique_ptr<Backend> cpu_ = cpu_backend(1);
};

TEST(GpuChecks, NameEachLayerThatIsWrongOrRefusedAndNoOther) {
  FaultyBackend backend;
  std::vector<std::string> findings;
  for (const Check& check : check_layers(backend, Precision::tf32)) {
    if (!check.passed()) findings.push_back(check.name + ": " + check.failure);
  }
  EXPECT_THAT(findings, testing::ElementsAre(
                            "average pool 3x7x5 to 3x1x1: not supported", "convolution 1x1 16x28x28 to 32x14x14: ",
                            "convolution 1x1 32x14x14 to 64x7x7: ", "average pool 64x7x7 to 64x1x1: not supported"));
}

TEST(GpuChecks, MeasureAnErrorByLength) {
  EXPECT_DOUBLE_EQ(relative_error(std::array{3.0F, 5.0F}, std::array{3.0F, 4.0F}), 0.2);
  EXPECT_TRUE(std::isnan(relative_error(std::array{NAN}, std::array{1.0F})));
}

}  // namespace
}  // namespace paceline::models

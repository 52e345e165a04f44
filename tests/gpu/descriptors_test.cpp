// The real cuDNN, as far as it works without a GPU.

#include "models/cuda/descriptors.hpp"

#include "tests/support/expect_error.hpp"

namespace paceline::test {
namespace {

using namespace models;
using namespace models::cuda;
using Kind = LayerSpec::Kind;
using Sizes = std::array<int, 8>;

constexpr int batch = 64;

// Its extents, and then its strides.
Sizes sizes_in(const Tensor& tensor) {
  Sizes is{};
  cudnnDataType_t type{};
  require(
      cudnnGetTensor4dDescriptor(tensor.get(), &type, &is[0], &is[1], &is[2], &is[3], &is[4], &is[5], &is[6], &is[7]),
      "read");
  EXPECT_EQ(type, CUDNN_DATA_FLOAT);
  return is;
}

Sizes channels_last(const Shape& shape) {
  const int c = narrow(shape.channels);
  const int h = narrow(shape.height);
  const int w = narrow(shape.width);
  return {batch, c, h, w, h * w * c, 1, w * c, c};
}

void expect_convolution(const LayerSpec& spec, Precision precision) {
  const ConvolutionDescriptors is(spec, batch, precision);
  EXPECT_EQ(sizes_in(is.input), channels_last(spec.input));
  EXPECT_EQ(sizes_in(is.output), channels_last(spec.output));
  std::size_t bytes = 0;
  require(cudnnGetFilterSizeInBytes(is.filters.get(), &bytes), "read");
  EXPECT_EQ(bytes, spec.weight_count() * sizeof(float));
  cudnnMathType_t math{};
  require(cudnnGetConvolutionMathType(is.convolution.get(), &math), "read");
  EXPECT_EQ(math, precision == Precision::fp32 ? CUDNN_FMA_MATH : CUDNN_DEFAULT_MATH);
}

TEST(CudnnDescriptors, FitEveryLayerOfEveryNetwork) {
  std::size_t described = 0;
  for (const auto model : model_names()) {
    for (const Shape input : {Shape{1, 28, 28}, Shape{3, 32, 32}, Shape{2, 9, 5}}) {
      for (const LayerSpec& spec : reference_network(model, input, 10)) {
        SCOPED_TRACE(fmt::format("{} {} at {}x{}", model, spec.name, input.height, input.width));
        if (spec.kind == Kind::convolution) {
          for (const auto precision : {Precision::fp32, Precision::tf32}) expect_convolution(spec, precision);
        } else if (spec.kind == Kind::max_pool || spec.kind == Kind::average_pool) {
          const PoolingDescriptors is(spec, batch);
          EXPECT_EQ(sizes_in(is.input), channels_last(spec.input));
          EXPECT_EQ(sizes_in(is.output), channels_last(spec.output));
        } else if (spec.kind == Kind::batch_norm) {
          const BatchNormDescriptors is(spec, batch);
          EXPECT_EQ(sizes_in(is.images), channels_last(spec.input));
          EXPECT_THAT(std::span<const int>(sizes_in(is.channels).data(), 4),
                      testing::ElementsAre(1, spec.input.channels, 1, 1));
        } else {
          continue;
        }
        ++described;
      }
    }
  }
  EXPECT_EQ(described, 3U * (4 + 43));
}

TEST(CudnnDescriptors, RefuseWhatDoesNotFit) {
  const auto convolving = [](Shape input, Shape output, std::size_t samples) {
    return error_of(
        [&] { return ConvolutionDescriptors({Kind::convolution, input, output, "conv"}, samples, Precision::tf32); });
  };
  EXPECT_THAT(convolving({3, 8, 8}, {4, 7, 8}, 1), HasSubstr("cuDNN makes 4x8x8 of a layer whose output is 4x7x8"));
  EXPECT_THAT(convolving({0, 8, 8}, {4, 8, 8}, 1), HasSubstr("CUDNN_STATUS_BAD_PARAM"));
  EXPECT_THAT(convolving({3, 1024, 1024}, {4, 1024, 1024}, 1024), HasSubstr("lower train.batch"));
  EXPECT_THAT(error_of([] { return PoolingDescriptors({Kind::max_pool, {3, 7, 7}, {3, 4, 4}}, 1); }),
              HasSubstr("makes 3x3x3"));
}

}  // namespace
}  // namespace paceline::test

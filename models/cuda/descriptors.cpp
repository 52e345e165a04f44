#include "models/cuda/descriptors.hpp"

namespace paceline::models::cuda {
namespace {

// In cuDNN's order, which is the same for every layout.
struct Extents {
  int batch = 0;
  int channels = 0;
  int height = 0;
  int width = 0;

  friend bool operator==(const Extents&, const Extents&) = default;
};

Extents extents_of(std::size_t batch, const Shape& shape) {
  (void)narrow(batch * shape.count());
  return {narrow(batch), narrow(shape.channels), narrow(shape.height), narrow(shape.width)};
}

Tensor new_tensor() { return created<Tensor>(cudnnCreateTensorDescriptor, "describe a tensor"); }

Tensor images_of(std::size_t batch, const Shape& shape) {
  const Extents size = extents_of(batch, shape);
  Tensor tensor = new_tensor();
  require(cudnnSetTensor4dDescriptor(tensor.get(), CUDNN_TENSOR_NHWC, CUDNN_DATA_FLOAT, size.batch, size.channels,
                                     size.height, size.width),
          "describe a batch of images");
  return tensor;
}

void require_output(const Extents& theirs, const LayerSpec& spec, std::size_t batch) {
  if (theirs == extents_of(batch, spec.output)) return;
  throw running_error("cuDNN makes {}x{}x{} of a layer whose output is {}x{}x{}", theirs.channels, theirs.height,
                      theirs.width, spec.output.channels, spec.output.height, spec.output.width);
}

}  // namespace

ConvolutionDescriptors::ConvolutionDescriptors(const LayerSpec& spec, std::size_t batch, Precision precision)
    : input(images_of(batch, spec.input)),
      output(images_of(batch, spec.output)),
      filters(created<decltype(filters)>(cudnnCreateFilterDescriptor, "describe filters")),
      convolution(created<decltype(convolution)>(cudnnCreateConvolutionDescriptor, "describe a convolution")) {
  const int window = narrow(spec.window);
  const int stride = narrow(spec.stride);
  require(cudnnSetFilter4dDescriptor(filters.get(), CUDNN_DATA_FLOAT, CUDNN_TENSOR_NHWC, narrow(spec.output.channels),
                                     narrow(spec.input.channels), window, window),
          "describe filters");
  // PyTorch's convolution does not mirror its filters.
  require(cudnnSetConvolution2dDescriptor(convolution.get(), window / 2, window / 2, stride, stride, 1, 1,
                                          CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT),
          "describe a convolution");
  // The default allows TF32, but no conversion to half precision.
  require(cudnnSetConvolutionMathType(convolution.get(),
                                      precision == Precision::fp32 ? CUDNN_FMA_MATH : CUDNN_DEFAULT_MATH),
          "set a convolution's precision");
  Extents size;
  require(cudnnGetConvolution2dForwardOutputDim(convolution.get(), input.get(), filters.get(), &size.batch,
                                                &size.channels, &size.height, &size.width),
          "size a convolution's output");
  require_output(size, spec, batch);
}

PoolingDescriptors::PoolingDescriptors(const LayerSpec& spec, std::size_t batch)
    : input(images_of(batch, spec.input)),
      output(images_of(batch, spec.output)),
      pooling(created<decltype(pooling)>(cudnnCreatePoolingDescriptor, "describe pooling")) {
  const bool is_max = spec.kind == LayerSpec::Kind::max_pool;
  const int height = is_max ? 2 : narrow(spec.input.height);
  const int width = is_max ? 2 : narrow(spec.input.width);
  // The windows do not overlap, so even the plain maximum repeats its bits. It gives a tie to the first, as PyTorch
  // does.
  const auto mode = is_max ? CUDNN_POOLING_MAX : CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING;
  require(cudnnSetPooling2dDescriptor(pooling.get(), mode, CUDNN_PROPAGATE_NAN, height, width, 0, 0, height, width),
          "describe pooling");
  Extents size;
  require(cudnnGetPooling2dForwardOutputDim(pooling.get(), input.get(), &size.batch, &size.channels, &size.height,
                                            &size.width),
          "size a pooling's output");
  require_output(size, spec, batch);
}

BatchNormDescriptors::BatchNormDescriptors(const LayerSpec& spec, std::size_t batch)
    : images(images_of(batch, spec.input)), channels(new_tensor()) {
  require(cudnnDeriveBNTensorDescriptor(channels.get(), images.get(), batch_norm_mode), "describe batch normalisation");
}

}  // namespace paceline::models::cuda

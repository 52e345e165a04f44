#pragma once

#include "models/backend.hpp"
#include "models/cuda/status.hpp"

/// How each layer is described to cuDNN. None of this needs a GPU, and each throws Error unless cuDNN works out the
/// same output as the layer's spec has.
namespace paceline::models::cuda {

using Tensor = Handle<cudnnTensorDescriptor_t, cudnnDestroyTensorDescriptor>;

struct ConvolutionDescriptors {
  ConvolutionDescriptors(const LayerSpec& spec, std::size_t batch, Precision precision);

  Tensor input;
  Tensor output;
  Handle<cudnnFilterDescriptor_t, cudnnDestroyFilterDescriptor> filters;  ///< [output][y][x][input]
  Handle<cudnnConvolutionDescriptor_t, cudnnDestroyConvolutionDescriptor> convolution;
};

struct PoolingDescriptors {
  PoolingDescriptors(const LayerSpec& spec, std::size_t batch);

  Tensor input;
  Tensor output;
  Handle<cudnnPoolingDescriptor_t, cudnnDestroyPoolingDescriptor> pooling;
};

/// As PyTorch trains with channels last. The plain mode takes up to 30 times as long there, which was most of a step of
/// resnet20. cuDNN warns of overflow in this one, but on an H100 it is exact for inputs of up to 1e15.
constexpr auto batch_norm_mode = CUDNN_BATCHNORM_SPATIAL_PERSISTENT;

struct BatchNormDescriptors {
  BatchNormDescriptors(const LayerSpec& spec, std::size_t batch);

  Tensor images;
  Tensor channels;  ///< Of the weight, the bias and the statistics.
};

}  // namespace paceline::models::cuda

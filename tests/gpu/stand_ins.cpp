// The calls of cuDNN and cuBLAS that need a GPU, as plain loops on the strict GPU's streams. Linked with the real
// layers, they show that those pass the right memory, transposes, leading dimensions, workspaces and blending factors.
// They read their shapes from the real library's descriptors. They show nothing of what NVIDIA's kernels accept.

#include <cmath>
#include <cstring>

#include "models/cuda/status.hpp"
#include "tests/gpu/strict_gpu.hpp"

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name, misc-misplaced-const)
namespace {

using paceline::check;
using paceline::models::cuda::require;

struct Library {
  paceline::test::StrictQueue* queue = nullptr;
};

void give(void* handle, std::function<void()> work) {
  auto* queue = static_cast<Library*>(handle)->queue;
  check(queue != nullptr, "the library was given a stream");
  queue->give(std::move(work));
}

// A tensor or filters, with the factors that blend a result into it.
struct View {
  View(cudnnTensorDescriptor_t descriptor, const void* memory)
      : values(static_cast<float*>(const_cast<void*>(memory))) {
    cudnnDataType_t type{};
    require(cudnnGetTensor4dDescriptor(descriptor, &type, &n, &c, &h, &w, &strides[0], &strides[1], &strides[2],
                                       &strides[3]),
            "read a tensor");
  }
  View(cudnnFilterDescriptor_t descriptor, const void* memory)
      : values(static_cast<float*>(const_cast<void*>(memory))) {
    cudnnDataType_t type{};
    cudnnTensorFormat_t format{};
    require(cudnnGetFilter4dDescriptor(descriptor, &type, &format, &n, &c, &h, &w), "read filters");
    strides = format == CUDNN_TENSOR_NHWC ? std::array{h * w * c, 1, w * c, c} : std::array{c * h * w, h * w, w, 1};
  }

  float& operator()(int i, int j, int y, int x) const {
    return values[i * strides[0] + j * strides[1] + y * strides[2] + x * strides[3]];
  }
  void each(const auto& visit) const {
    for (int at = 0; at < n * c * h * w; ++at) visit(at / w / h / c, at / w / h % c, at / w % h, at % w);
  }
  // With a factor of 0, what was there is not read.
  void scale(float beta) const {
    each([&](auto... at) { (*this)(at...) = beta == 0 ? 0 : beta * (*this)(at...); });
  }

  float* values;
  int n = 0, c = 0, h = 0, w = 0;
  std::array<int, 4> strides{};
};

float factor(const void* on_host) { return *static_cast<const float*>(on_host); }

// Only the last of three is both usable and deterministic, and it needs a workspace.
constexpr int good_algorithm = 1;
std::size_t workspace_for(cudnnTensorDescriptor_t tensor) {
  return 8 * static_cast<std::size_t>(View(tensor, nullptr).c);
}

template <class Candidate>
cudnnStatus_t list(int room, int* count, Candidate* candidates) {
  using Algorithm = decltype(Candidate::algo);
  const std::array<Candidate, 3> all{
      {{.algo = static_cast<Algorithm>(2), .status = CUDNN_STATUS_NOT_SUPPORTED, .determinism = CUDNN_DETERMINISTIC},
       {.algo = static_cast<Algorithm>(0), .determinism = CUDNN_NON_DETERMINISTIC},
       {.algo = static_cast<Algorithm>(good_algorithm), .determinism = CUDNN_DETERMINISTIC}}};
  *count = std::min(room, 3);
  std::copy_n(all.begin(), *count, candidates);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t size(cudnnTensorDescriptor_t output, std::size_t* bytes) {
  *bytes = workspace_for(output);
  return CUDNN_STATUS_SUCCESS;
}

enum class Result : std::uint8_t { input, filters, output };

struct Call {
  cudnnHandle_t handle;
  cudnnConvolutionDescriptor_t convolution;
  int algorithm;
  std::span<std::byte> workspace;
  const void* alpha;
  const void* beta;
};

// All three are sums over the same products.
cudnnStatus_t convolve(const Call& call, Result result, View x, View f, cudnnTensorDescriptor_t output,
                       const void* memory) {
  const View y(output, memory);
  std::array<int, 6> by{};  // Padding, stride and dilation.
  cudnnConvolutionMode_t mode{};
  cudnnDataType_t type{};
  require(
      cudnnGetConvolution2dDescriptor(call.convolution, &by[0], &by[1], &by[2], &by[3], &by[4], &by[5], &mode, &type),
      "read a convolution");
  if (call.algorithm != good_algorithm || call.workspace.size() < workspace_for(output) || f.n != y.c || f.c != x.c ||
      mode != CUDNN_CROSS_CORRELATION) {
    return CUDNN_STATUS_BAD_PARAM;
  }
  give(call.handle, [=, workspace = call.workspace, alpha = factor(call.alpha), beta = factor(call.beta)] {
    std::ranges::fill(workspace, std::byte{0xFF});
    (result == Result::input ? x : result == Result::filters ? f : y).scale(beta);
    y.each([&](int n, int k, int row, int column) {
      for (int tap = 0; tap < f.h * f.w; ++tap) {
        const int from_row = row * by[2] - by[0] + tap / f.w * by[4];
        const int from_column = column * by[3] - by[1] + tap % f.w * by[5];
        if (from_row < 0 || from_row >= x.h || from_column < 0 || from_column >= x.w) continue;
        for (int c = 0; c < x.c; ++c) {
          float& in = x(n, c, from_row, from_column);
          float& weight = f(k, c, tap / f.w, tap % f.w);
          float& out = y(n, k, row, column);
          if (result == Result::output) out += alpha * in * weight;
          if (result == Result::input) in += alpha * out * weight;
          if (result == Result::filters) weight += alpha * out * in;
        }
      }
    });
  });
  return CUDNN_STATUS_SUCCESS;
}

// Calls `visit(input's place, output's place, share)` for each pair that the pooling joins.
auto pooled_pairs(cudnnPoolingDescriptor_t pooling, View x, View y) {
  cudnnPoolingMode_t mode{};
  cudnnNanPropagation_t nan{};
  std::array<int, 6> by{};  // Window, padding and stride.
  require(cudnnGetPooling2dDescriptor(pooling, &mode, &nan, &by[0], &by[1], &by[2], &by[3], &by[4], &by[5]),
          "read a pooling");
  return [=](const auto& visit) {
    y.each([&](int n, int c, int row, int column) {
      const auto place = [&](int tap) {
        return &x(n, c, row * by[4] + tap / by[1], column * by[5] + tap % by[1]) - x.values;
      };
      const auto output = &y(n, c, row, column) - y.values;
      int best = 0;
      for (int tap = 0; tap < by[0] * by[1]; ++tap) {
        if (x.values[place(tap)] > x.values[place(best)]) best = tap;
        if (mode != CUDNN_POOLING_MAX) visit(place(tap), output, 1 / static_cast<float>(by[0] * by[1]));
      }
      if (mode == CUDNN_POOLING_MAX) visit(place(best), output, 1.0F);
    });
  };
}

std::vector<double> channel_means(const View& x, const auto& term) {
  std::vector<double> means(x.c);
  x.each([&](int n, int c, int row, int column) { means[c] += term(n, c, row, column) / (x.n * x.h * x.w); });
  return means;
}

float* floats(const void* memory) { return static_cast<float*>(const_cast<void*>(memory)); }

}  // namespace

extern "C" {

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  return *handle = reinterpret_cast<cudnnHandle_t>(new Library), CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  return delete reinterpret_cast<Library*>(handle), CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  reinterpret_cast<Library*>(handle)->queue = reinterpret_cast<paceline::test::StrictQueue*>(stream);
  return CUDNN_STATUS_SUCCESS;
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  return *handle = reinterpret_cast<cublasHandle_t>(new Library), CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  return delete reinterpret_cast<Library*>(handle), CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasSetMathMode(cublasHandle_t /*handle*/, cublasMath_t /*mode*/) { return CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  return cudnnSetStream(reinterpret_cast<cudnnHandle_t>(handle), stream), CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
                           const float* alpha, const float* a, int lda, const float* b, int ldb, const float* beta,
                           float* c, int ldc) {
  const bool plain_a = op_a == CUBLAS_OP_N;
  const bool plain_b = op_b == CUBLAS_OP_N;
  if (lda < (plain_a ? m : k) || ldb < (plain_b ? k : n) || ldc < m) return CUBLAS_STATUS_INVALID_VALUE;
  give(handle, [=, alpha = *alpha, beta = *beta] {
    for (int at = 0; at < m * n; ++at) {
      const int i = at % m;
      const int j = at / m;
      double sum = 0;
      for (int l = 0; l < k; ++l)
        sum += a[plain_a ? i + l * lda : l + i * lda] * b[plain_b ? l + j * ldb : j + l * ldb];
      c[i + j * ldc] = static_cast<float>(alpha * sum + (beta == 0 ? 0 : beta * c[i + j * ldc]));
    }
  });
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSgemv(cublasHandle_t handle, cublasOperation_t op, int m, int n, const float* alpha,
                           const float* a, int lda, const float* x, int x_step, const float* beta, float* y,
                           int y_step) {
  if (op != CUBLAS_OP_N || x_step != 1 || y_step != 1) return CUBLAS_STATUS_NOT_SUPPORTED;
  return cublasSgemm(handle, op, CUBLAS_OP_N, m, 1, n, alpha, a, lda, x, n, beta, y, m);
}

cudnnStatus_t cudnnGetConvolutionForwardAlgorithm_v7(cudnnHandle_t, cudnnTensorDescriptor_t, cudnnFilterDescriptor_t,
                                                     cudnnConvolutionDescriptor_t, cudnnTensorDescriptor_t, int room,
                                                     int* count, cudnnConvolutionFwdAlgoPerf_t* all) {
  return list(room, count, all);
}
cudnnStatus_t cudnnGetConvolutionBackwardDataAlgorithm_v7(cudnnHandle_t, cudnnFilterDescriptor_t,
                                                          cudnnTensorDescriptor_t, cudnnConvolutionDescriptor_t,
                                                          cudnnTensorDescriptor_t, int room, int* count,
                                                          cudnnConvolutionBwdDataAlgoPerf_t* all) {
  return list(room, count, all);
}
cudnnStatus_t cudnnGetConvolutionBackwardFilterAlgorithm_v7(cudnnHandle_t, cudnnTensorDescriptor_t,
                                                            cudnnTensorDescriptor_t, cudnnConvolutionDescriptor_t,
                                                            cudnnFilterDescriptor_t, int room, int* count,
                                                            cudnnConvolutionBwdFilterAlgoPerf_t* all) {
  return list(room, count, all);
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(cudnnHandle_t, cudnnTensorDescriptor_t, cudnnFilterDescriptor_t,
                                                      cudnnConvolutionDescriptor_t, cudnnTensorDescriptor_t y,
                                                      cudnnConvolutionFwdAlgo_t, size_t* bytes) {
  return size(y, bytes);
}
cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(cudnnHandle_t, cudnnFilterDescriptor_t,
                                                           cudnnTensorDescriptor_t dy, cudnnConvolutionDescriptor_t,
                                                           cudnnTensorDescriptor_t, cudnnConvolutionBwdDataAlgo_t,
                                                           size_t* bytes) {
  return size(dy, bytes);
}
cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(cudnnHandle_t, cudnnTensorDescriptor_t,
                                                             cudnnTensorDescriptor_t dy, cudnnConvolutionDescriptor_t,
                                                             cudnnFilterDescriptor_t, cudnnConvolutionBwdFilterAlgo_t,
                                                             size_t* bytes) {
  return size(dy, bytes);
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, const void* alpha, cudnnTensorDescriptor_t x_is,
                                      const void* x, cudnnFilterDescriptor_t w_is, const void* w,
                                      cudnnConvolutionDescriptor_t how, cudnnConvolutionFwdAlgo_t algorithm,
                                      void* workspace, size_t bytes, const void* beta, cudnnTensorDescriptor_t y_is,
                                      void* y) {
  const Call call{handle, how, algorithm, {static_cast<std::byte*>(workspace), bytes}, alpha, beta};
  return convolve(call, Result::output, {x_is, x}, {w_is, w}, y_is, y);
}

cudnnStatus_t cudnnConvolutionBackwardData(cudnnHandle_t handle, const void* alpha, cudnnFilterDescriptor_t w_is,
                                           const void* w, cudnnTensorDescriptor_t dy_is, const void* dy,
                                           cudnnConvolutionDescriptor_t how, cudnnConvolutionBwdDataAlgo_t algorithm,
                                           void* workspace, size_t bytes, const void* beta,
                                           cudnnTensorDescriptor_t dx_is, void* dx) {
  const Call call{handle, how, algorithm, {static_cast<std::byte*>(workspace), bytes}, alpha, beta};
  return convolve(call, Result::input, {dx_is, dx}, {w_is, w}, dy_is, dy);
}

cudnnStatus_t cudnnConvolutionBackwardFilter(cudnnHandle_t handle, const void* alpha, cudnnTensorDescriptor_t x_is,
                                             const void* x, cudnnTensorDescriptor_t dy_is, const void* dy,
                                             cudnnConvolutionDescriptor_t how,
                                             cudnnConvolutionBwdFilterAlgo_t algorithm, void* workspace, size_t bytes,
                                             const void* beta, cudnnFilterDescriptor_t dw_is, void* dw) {
  const Call call{handle, how, algorithm, {static_cast<std::byte*>(workspace), bytes}, alpha, beta};
  return convolve(call, Result::filters, {x_is, x}, {dw_is, dw}, dy_is, dy);
}

cudnnStatus_t cudnnPoolingForward(cudnnHandle_t handle, cudnnPoolingDescriptor_t how, const void* alpha,
                                  cudnnTensorDescriptor_t x_is, const void* x, const void* beta,
                                  cudnnTensorDescriptor_t y_is, void* y) {
  const View out(y_is, y);
  give(handle, [=, pairs = pooled_pairs(how, {x_is, x}, out), alpha = factor(alpha), beta = factor(beta)] {
    out.scale(beta);
    pairs([&](auto from, auto to, float share) { out.values[to] += alpha * share * floats(x)[from]; });
  });
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnPoolingBackward(cudnnHandle_t handle, cudnnPoolingDescriptor_t how, const void* alpha,
                                   cudnnTensorDescriptor_t /*y_is*/, const void* /*y*/, cudnnTensorDescriptor_t dy_is,
                                   const void* dy, cudnnTensorDescriptor_t x_is, const void* x, const void* beta,
                                   cudnnTensorDescriptor_t dx_is, void* dx) {
  const View in(dx_is, dx);
  give(handle, [=, pairs = pooled_pairs(how, {x_is, x}, {dy_is, dy}), alpha = factor(alpha), beta = factor(beta)] {
    in.scale(beta);
    pairs([&](auto from, auto to, float share) { in.values[from] += alpha * share * floats(dy)[to]; });
  });
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBatchNormalizationForwardInference(cudnnHandle_t handle, cudnnBatchNormMode_t, const void* alpha,
                                                      const void* beta, cudnnTensorDescriptor_t x_is, const void* x,
                                                      cudnnTensorDescriptor_t y_is, void* y, cudnnTensorDescriptor_t,
                                                      const void* scale, const void* bias, const void* mean,
                                                      const void* variance, double eps) {
  give(handle, [=, in = View(x_is, x), out = View(y_is, y), alpha = factor(alpha), beta = factor(beta)] {
    out.scale(beta);
    out.each([&](int n, int c, int row, int column) {
      const double normal = (in(n, c, row, column) - floats(mean)[c]) / std::sqrt(floats(variance)[c] + eps);
      out(n, c, row, column) += static_cast<float>(alpha * (floats(scale)[c] * normal + floats(bias)[c]));
    });
  });
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, cudnnTensorDescriptor_t x_is, cudnnTensorDescriptor_t,
    cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, cudnnActivationDescriptor_t, std::size_t* bytes) {
  return size(x_is, bytes);
}

cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(cudnnHandle_t, cudnnBatchNormMode_t,
                                                                cudnnBatchNormOps_t, cudnnTensorDescriptor_t x_is,
                                                                cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
                                                                cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
                                                                cudnnTensorDescriptor_t, cudnnActivationDescriptor_t,
                                                                std::size_t* bytes) {
  return size(x_is, bytes);
}

cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(cudnnHandle_t, cudnnBatchNormMode_t,
                                                                   cudnnBatchNormOps_t, cudnnActivationDescriptor_t,
                                                                   cudnnTensorDescriptor_t x_is, std::size_t* bytes) {
  return size(x_is, bytes);
}

cudnnStatus_t cudnnBatchNormalizationForwardTrainingEx(
    cudnnHandle_t handle, cudnnBatchNormMode_t, cudnnBatchNormOps_t, const void* alpha, const void* beta,
    cudnnTensorDescriptor_t x_is, const void* x, cudnnTensorDescriptor_t, const void*, cudnnTensorDescriptor_t y_is,
    void* y, cudnnTensorDescriptor_t, const void* scale, const void* bias, double share, void* running_mean,
    void* running_variance, double eps, void* saved_mean, void* saved_inverse, cudnnActivationDescriptor_t, void*,
    std::size_t workspace_bytes, void*, std::size_t reserve_bytes) {
  if (std::min(workspace_bytes, reserve_bytes) < workspace_for(x_is)) return CUDNN_STATUS_BAD_PARAM;
  give(handle, [=, in = View(x_is, x), out = View(y_is, y), alpha = factor(alpha), beta = factor(beta)] {
    const auto mean = channel_means(in, [&](auto... at) { return double{in(at...)}; });
    const auto variance =
        channel_means(in, [&](int n, int c, auto... at) { return std::pow(in(n, c, at...) - mean[c], 2); });
    const double count = in.n * in.h * in.w;
    const auto blend = [share](float& old, double fresh) {
      old = static_cast<float>((1 - share) * old + share * fresh);
    };
    for (int c = 0; c < in.c; ++c) {
      floats(saved_mean)[c] = static_cast<float>(mean[c]);
      floats(saved_inverse)[c] = static_cast<float>(1 / std::sqrt(variance[c] + eps));
      if (running_mean != nullptr) blend(floats(running_mean)[c], mean[c]);
      if (running_mean != nullptr) blend(floats(running_variance)[c], variance[c] * count / (count - 1));
    }
    out.scale(beta);
    out.each([&](int n, int c, auto... at) {
      const float normal = (in(n, c, at...) - floats(saved_mean)[c]) * floats(saved_inverse)[c];
      out(n, c, at...) += alpha * (floats(scale)[c] * normal + floats(bias)[c]);
    });
  });
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBatchNormalizationBackwardEx(
    cudnnHandle_t handle, cudnnBatchNormMode_t, cudnnBatchNormOps_t, const void* data_alpha, const void* data_beta,
    const void* own_alpha, const void* own_beta, cudnnTensorDescriptor_t x_is, const void* x, cudnnTensorDescriptor_t,
    const void*, cudnnTensorDescriptor_t dy_is, const void* dy, cudnnTensorDescriptor_t, void*,
    cudnnTensorDescriptor_t dx_is, void* dx, cudnnTensorDescriptor_t channels, const void* scale, const void*,
    void* scale_slope, void* bias_slope, double /*eps*/, const void* saved_mean, const void* saved_inverse,
    cudnnActivationDescriptor_t, void*, std::size_t workspace_bytes, void*, std::size_t reserve_bytes) {
  if (std::min(workspace_bytes, reserve_bytes) < workspace_for(x_is)) return CUDNN_STATUS_BAD_PARAM;
  const std::array factors{factor(data_alpha), factor(data_beta), factor(own_alpha), factor(own_beta)};
  give(handle, [=, in = View(x_is, x), above = View(dy_is, dy), below = View(dx_is, dx),
                scales = View(channels, scale_slope), biases = View(channels, bias_slope)] {
    const auto normal = [&](int n, int c, auto... at) {
      return double{in(n, c, at...) - floats(saved_mean)[c]} * floats(saved_inverse)[c];
    };
    const auto plain = channel_means(in, [&](auto... at) { return double{above(at...)}; });
    const auto weighted = channel_means(in, [&](auto... at) { return above(at...) * normal(at...); });
    below.scale(factors[1]);
    below.each([&](int n, int c, auto... at) {
      const double centred = above(n, c, at...) - plain[c] - normal(n, c, at...) * weighted[c];
      below(n, c, at...) += static_cast<float>(factors[0] * floats(scale)[c] * floats(saved_inverse)[c] * centred);
    });
    scales.scale(factors[3]);
    biases.scale(factors[3]);
    for (int c = 0; c < in.c; ++c) {
      scales(0, c, 0, 0) += static_cast<float>(factors[2] * weighted[c] * in.n * in.h * in.w);
      biases(0, c, 0, 0) += static_cast<float>(factors[2] * plain[c] * in.n * in.h * in.w);
    }
  });
  return CUDNN_STATUS_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name, misc-misplaced-const)

#include "models/cuda/context.hpp"

namespace paceline::models::cuda {

// A handle belongs to the GPU that is current when it is made.
Context::Context(std::shared_ptr<GpuDevice> device, Precision precision)
    : device_(std::move(device)), precision_(precision), stream_(device_->make_stream()) {
  device_->select();
  cudnn_ = created<decltype(cudnn_)>(cudnnCreate, "start");
  cublas_ = created<decltype(cublas_)>(cublasCreate, "start");
  auto* stream = static_cast<cudaStream_t>(stream_->handle());
  require(cudnnSetStream(cudnn(), stream), "take a stream");
  require(cublasSetStream(cublas(), stream), "take a stream");
  require(cublasSetMathMode(cublas(), precision == Precision::fp32 ? CUBLAS_DEFAULT_MATH : CUBLAS_TF32_TENSOR_OP_MATH),
          "set its precision");
}

// The handles are destroyed on their own GPU.
Context::~Context() {
  try {
    device_->select();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it has failed, or the process is ending.
  }
}

cudnnHandle_t Context::cudnn() const {
  device_->select();
  return cudnn_.get();
}

cublasHandle_t Context::cublas() const {
  device_->select();
  return cublas_.get();
}

// Freeing the smaller one waits for the work that uses it.
void Context::reserve_workspace(std::size_t bytes) {
  if (bytes > workspace_.count) workspace_ = device_->allocate<std::byte>(bytes);
}

void Context::reserve_rows(std::size_t rows) {
  if (rows <= ones_.count) return;
  ones_ = device_->allocate<float>(rows);
  stream_->run(rows, kernels::Fill{ones_.data(), 1});
}

// To cuBLAS, which is column-major, the matrix is its own transpose.
void Context::sum_rows(const float* matrix, std::size_t rows, std::size_t columns, float* sums) const {
  check(rows <= ones_.count, "the rows were reserved");
  require(cublasSgemv(cublas(), CUBLAS_OP_N, narrow(columns), narrow(rows), &one, matrix, narrow(columns), ones_.data(),
                      1, &zero, sums, 1),
          "sum a bias's gradient");
}

}  // namespace paceline::models::cuda

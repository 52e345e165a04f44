#pragma once

#include "models/backend.hpp"
#include "models/cuda/status.hpp"

namespace paceline::models::cuda {

/// The blending factors with which a call overwrites its result. Both libraries read them from the host.
inline constexpr float one = 1;
inline constexpr float zero = 0;

/// What the layers of one GPU share. They all use one stream, and so can share their scratch memory.
class Context {
 public:
  Context(std::shared_ptr<GpuDevice> device, Precision precision);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  [[nodiscard]] GpuDevice& device() const { return *device_; }
  [[nodiscard]] Stream& stream() const { return *stream_; }
  [[nodiscard]] Precision precision() const { return precision_; }
  /// These two also make the GPU current.
  [[nodiscard]] cudnnHandle_t cudnn() const;
  [[nodiscard]] cublasHandle_t cublas() const;

  /// A layer reserves when it is made, and asks again in each pass, since a later layer may move the memory.
  void reserve_workspace(std::size_t bytes);
  [[nodiscard]] const Array<std::byte>& workspace() const { return workspace_; }

  void reserve_rows(std::size_t rows);
  /// Sums a row-major matrix down its columns.
  void sum_rows(const float* matrix, std::size_t rows, std::size_t columns, float* sums) const;

 private:
  std::shared_ptr<GpuDevice> device_;
  Precision precision_;
  std::unique_ptr<Stream> stream_;
  Handle<cudnnHandle_t, cudnnDestroy> cudnn_;
  Handle<cublasHandle_t, cublasDestroy> cublas_;
  Array<std::byte> workspace_;
  Array<float> ones_;
};

}  // namespace paceline::models::cuda

#pragma once

#include <cublas_v2.h>
#include <cudnn.h>

#include <array>
#include <memory>

#include "base/errors.hpp"

namespace paceline::models::cuda {

constexpr const char* memory_remedy =
    "; the GPU has too little free memory, so lower train.batch or run fewer workers on it";

/// `action` follows "cannot".
inline void require(cudnnStatus_t status, const char* action) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::array<char, 256> detail{};
  cudnnGetLastErrorString(detail.data(), detail.size());
  throw running_error("cuDNN cannot {}: {} {}{}", action, cudnnGetErrorString(status), detail.data(),
                      status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED ? memory_remedy : "");
}

inline void require(cublasStatus_t status, const char* action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw running_error("cuBLAS cannot {}: {}{}", action, cublasGetStatusName(status),
                      status == CUBLAS_STATUS_ALLOC_FAILED ? memory_remedy : "");
}

/// Destroying fails only once the GPU has, which the next call that can throw reports.
template <auto Destroy>
struct Destroyer {
  template <class Object>
  void operator()(Object* object) const {
    (void)Destroy(object);
  }
};

template <class Pointer, auto Destroy>
using Handle = std::unique_ptr<std::remove_pointer_t<Pointer>, Destroyer<Destroy>>;

template <class Owner, class Create>
[[nodiscard]] Owner created(Create create, const char* action) {
  typename Owner::pointer object = nullptr;
  require(create(&object), action);
  return Owner(object);
}

/// Both libraries count in 32 bits.
[[nodiscard]] inline int narrow(std::size_t size) {
  if (size > INT32_MAX) throw input_error("a layer has {} values, and a GPU's limit is 2^31; lower train.batch", size);
  return static_cast<int>(size);
}

}  // namespace paceline::models::cuda

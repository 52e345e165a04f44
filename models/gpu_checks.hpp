#pragma once

#include "models/backend.hpp"

/// Compares a back end with the CPU's.
namespace paceline::models {

struct Check {
  std::string name;
  double error = 0;  ///< The worst of its results, by relative_error().
  double tolerance = 0;
  std::string failure;  ///< Why it could not be run.

  [[nodiscard]] bool passed() const { return failure.empty() && error <= tolerance; }
};

/// The length of the difference over that of `wanted`; NaN if either holds one.
[[nodiscard]] double relative_error(std::span<const float> got, std::span<const float> wanted);

/// Every kernel of our own.
[[nodiscard]] std::vector<Check> check_kernels(Backend& backend);
/// Every layer of the reference networks, and some of odd sizes: outputs, gradients and statistics.
[[nodiscard]] std::vector<Check> check_layers(Backend& backend, Precision precision);
/// The logits and gradients of each reference network. The back end must be exact.
[[nodiscard]] std::vector<Check> check_networks(Backend& backend);

/// Arrays on a device, made from the host's and read back.
class Stock {
 public:
  explicit Stock(Backend& backend) : backend_(backend) {}

  template <class Value>
  std::span<Value> put(const std::vector<Value>& values) {
    const auto array = backend_.device().allocate<Value>(values.size());
    memory_.push_back(array.memory);
    write(array.span(), values);
    return array.span();
  }

  template <class Value>
  void write(std::span<Value> to, const std::vector<Value>& values) {
    move(std::as_writable_bytes(to), std::as_bytes(std::span(values)));
  }

  [[nodiscard]] std::vector<float> get(std::span<const float> from) {
    std::vector<float> values(from.size());
    move(std::as_writable_bytes(std::span(values)), std::as_bytes(from));
    return values;
  }

 private:
  void move(std::span<std::byte> to, std::span<const std::byte> from) {
    backend_.stream().copy(to, from);
    backend_.stream().wait("a copy for a check");
  }

  Backend& backend_;
  std::vector<std::shared_ptr<void>> memory_;
};

}  // namespace paceline::models

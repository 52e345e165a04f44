#pragma once

#include "models/backend.hpp"

namespace paceline::models {

/// The same on every back end, since it is a kernel of our own.
class Relu final : public Layer {
 public:
  Relu(Stream& stream, std::size_t count, const LayerMemory& memory) : stream_(stream), count_(count), at_(memory) {}

  void forward(Pass /*pass*/) override { stream_.run(count_, kernels::Relu{at_.input, at_.addend, at_.output}); }

  void backward() override {
    if (at_.input_gradient == nullptr) return;
    stream_.run(count_,
                kernels::ReluSlopes{at_.output, at_.output_gradient, at_.second_output_gradient, at_.input_gradient});
  }

 private:
  Stream& stream_;
  std::size_t count_;
  LayerMemory at_;
};

}  // namespace paceline::models

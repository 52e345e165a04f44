#include "models/cpu/pooled_convolution.hpp"

#include <algorithm>
#include <array>

#include "kernels/denormals.hpp"
#include "kernels/patches.hpp"
#include "models/cpu/image_layers.hpp"

namespace paceline::models::cpu {
namespace {

using kernels::Weighted;
constexpr std::size_t taps = 9;
// What the forward pass convolves at a time, to fit half of a second-level cache.
constexpr std::size_t slice_bytes = std::size_t{512} << 10;

// The backward pass works one sample at a time, on copies with a border of zeros, which stay in cache.
class PooledConvolution final : public Layer {
 public:
  PooledConvolution(const LayerSpec& spec, std::size_t batch, const LayerMemory& memory, Device& device)
      : batch_(batch),
        in_(spec.input),
        outputs_(spec.output.channels),
        at_(memory),
        row_floats_((in_.width + 2) * in_.channels),
        filter_floats_(taps * in_.channels),
        is_wide_(in_.channels % kernels::channel_block == 0),
        full_floats_(spec.output.count()),
        pooling_{in_.width * outputs_, in_.width / 2, outputs_},
        slice_(std::clamp<std::size_t>(slice_bytes / sizeof(float) / (full_floats_ + in_.count()), 1, batch)),
        slice_input_(floats(device, slice_ * in_.count())),
        slice_output_(floats(device, slice_ * full_floats_)),
        full_slopes_(floats(device, full_floats_)),
        image_(floats(device, (in_.height + 2) * row_floats_)),
        image_slopes_(floats(device, image_.size())),
        filters_(floats(device, outputs_ * filter_floats_)),
        filter_slopes_(floats(device, filters_.size())),
        places_(outputs_),
        by_pixel_(outputs_),
        by_output_(is_wide_ ? outputs_ * in_.height * in_.width : 0),
        counts_(outputs_),
        winners_(batch * (in_.height / 2) * pooling_.width * outputs_),
        convolution_(
            convolution(spec, slice_, {slice_input_.data(), slice_output_.data(), {}, {}, at_.weight, at_.bias})) {}

  void forward(Pass pass) override {
    for (std::size_t first = 0; first < batch_; first += slice_) {
      const auto count = std::min(slice_, batch_ - first);
      std::copy_n(at_.input + first * in_.count(), count * in_.count(), slice_input_.data());
      convolution_->forward(pass);
      for (std::size_t sample = 0; sample < count; ++sample) {
        for_each_pooled_row(first + sample, [&](std::size_t full, std::size_t pooled) {
          kernels::pool(pooling_, &slice_output_[sample * full_floats_ + full], at_.output + pooled, &winners_[pooled]);
        });
      }
    }
  }

  void backward() override {
    [[maybe_unused]] const FlushDenormals flush;
    for_each_weight([this](std::size_t stored, std::size_t ours) { filters_[ours] = at_.weight.weights[stored]; });
    std::ranges::fill(filter_slopes_, 0.0F);
    std::fill_n(at_.bias.gradient, outputs_, 0.0F);
    for (std::size_t sample = 0; sample < batch_; ++sample) {
      const float* input = at_.input + sample * in_.count();
      for (std::size_t y = 0; y < in_.height; ++y) std::copy_n(input + y * line(), line(), inside(image_, y));
      for_each_pooled_row(sample, [this](std::size_t full, std::size_t pooled) {
        kernels::unpool(pooling_, at_.output_gradient + pooled, &winners_[pooled], &full_slopes_[full]);
      });
      if (is_wide_) add_sparsely(full_slopes_.data());
      if (!is_wide_) add_densely(full_slopes_.data());
      add_bias_slopes(sample);
      for (std::size_t y = 0; y < in_.height && at_.input_gradient != nullptr; ++y) {
        std::copy_n(inside(image_slopes_, y), line(), at_.input_gradient + sample * in_.count() + y * line());
      }
    }
    for_each_weight(
        [this](std::size_t stored, std::size_t ours) { at_.weight.gradient[stored] = filter_slopes_[ours]; });
  }

 private:
  std::span<float> floats(Device& device, std::size_t count) {
    return memory_.emplace_back(device.allocate<float>(count)).span();
  }

  [[nodiscard]] std::size_t line() const { return in_.width * in_.channels; }
  [[nodiscard]] float* inside(std::span<float> bordered, std::size_t y) const {
    return bordered.data() + (y + 1) * row_floats_ + in_.channels;
  }

  // Gives the offsets of two rows in one sample's convolution, and of their pooled row in the batch.
  void for_each_pooled_row(std::size_t sample, const auto& visit) const {
    const auto rows = in_.height / 2;
    for (std::size_t y = 0; y < rows; ++y)
      visit(2 * y * pooling_.row_floats, (sample * rows + y) * pooling_.width * outputs_);
  }

  void add_bias_slopes(std::size_t sample) const {
    const auto count = winners_.size() / batch_;
    for (auto at = sample * count; at < (sample + 1) * count; at += outputs_) {
      for (std::size_t output = 0; output < outputs_; ++output) {
        const float slope = at_.output_gradient[at + output];
        at_.bias.gradient[output] += winners_[at + output] < 4 ? slope : 0;
      }
    }
  }

  // Vectors run along the input's channels if it is wide, and otherwise along the output's.
  void for_each_weight(const auto& visit) const {
    for (std::size_t output = 0, stored = 0; output < outputs_; ++output) {
      for (std::size_t channel = 0; channel < in_.channels; ++channel) {
        for (std::size_t tap = 0; tap < taps; ++tap) {
          visit(stored++, is_wide_ ? output * filter_floats_ + tap * in_.channels + channel
                                   : (channel * taps + tap) * outputs_ + output);
        }
      }
    }
  }

  void add_sparsely(const float* slopes) {
    const auto pixels = in_.height * in_.width;
    std::ranges::fill(image_slopes_, 0.0F);
    std::ranges::fill(counts_, 0);
    for (std::size_t pixel = 0; pixel < pixels; ++pixel, slopes += outputs_) {
      const auto corner =
          static_cast<std::uint32_t>(pixel / in_.width * row_floats_ + pixel % in_.width * in_.channels);
      const auto found = kernels::find_nonzero(slopes, outputs_, places_.data());
      for (std::size_t i = 0; i < found; ++i) {
        const auto output = places_[i];
        by_pixel_[i] = {static_cast<std::uint32_t>(output * filter_floats_), slopes[output]};
        by_output_[output * pixels + counts_[output]++] = {corner, slopes[output]};
      }
      if (found == 0 || at_.input_gradient == nullptr) continue;
      kernels::add_patches({by_pixel_.data(), found}, {filters_.data(), 3 * in_.channels},
                           {image_slopes_.data() + corner, row_floats_}, in_.channels);
    }
    for (std::size_t output = 0; output < outputs_; ++output) {
      kernels::add_patches({&by_output_[output * pixels], counts_[output]}, {image_.data(), row_floats_},
                           {&filter_slopes_[output * filter_floats_], 3 * in_.channels}, in_.channels);
    }
  }

  // With so few channels, finding the zeros would cost more than multiplying by them.
  void add_densely(const float* slopes) {
    for (std::size_t y = 0; y < in_.height; ++y) {
      for (std::size_t channel = 0; channel < in_.channels; ++channel) {
        kernels::add_products({&image_[y * row_floats_ + channel], row_floats_}, in_.channels, in_.width, slopes,
                              outputs_, &filter_slopes_[channel * taps * outputs_]);
      }
      slopes += pooling_.row_floats;
    }
  }

  std::size_t batch_;
  Shape in_;
  std::size_t outputs_;
  LayerMemory at_;
  std::size_t row_floats_;
  std::size_t filter_floats_;
  bool is_wide_;
  std::size_t full_floats_;
  kernels::PoolingRow pooling_;
  std::size_t slice_;

  std::vector<Array<float>> memory_;
  std::span<float> slice_input_;
  std::span<float> slice_output_;
  std::span<float> full_slopes_;  // An odd last row or column is never pooled, and stays zero.
  std::span<float> image_;
  std::span<float> image_slopes_;
  std::span<float> filters_;
  std::span<float> filter_slopes_;
  std::vector<std::uint32_t> places_;
  std::vector<Weighted> by_pixel_;
  std::vector<Weighted> by_output_;
  std::vector<std::size_t> counts_;
  std::vector<std::uint8_t> winners_;
  std::unique_ptr<Layer> convolution_;
};

}  // namespace

std::size_t pooled_convolution_layers(std::span<const LayerSpec> layers, bool needs_input_gradient) {
  using Kind = LayerSpec::Kind;
  constexpr std::array pattern{Kind::convolution, Kind::max_pool, Kind::relu};
  if (layers.size() < pattern.size() ||
      !std::ranges::equal(layers.first(pattern.size()), pattern, {}, &LayerSpec::kind))
    return 0;
  const LayerSpec& first = layers.front();
  const auto inputs = first.input.channels;
  const bool fits = first.has_bias && first.window == 3 && first.stride == 1 &&
                    first.output.channels % kernels::channel_block == 0 &&
                    (inputs % kernels::channel_block == 0 || (inputs <= 4 && !needs_input_gradient));
  return fits ? pattern.size() : 0;
}

std::unique_ptr<Layer> pooled_convolution(const LayerSpec& convolving, std::size_t batch, const LayerMemory& memory,
                                          Device& device) {
  return std::make_unique<PooledConvolution>(convolving, batch, memory, device);
}

}  // namespace paceline::models::cpu

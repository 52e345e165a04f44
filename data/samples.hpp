#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace paceline::data {

/// The places of some samples in their set.
using Part = std::vector<std::uint32_t>;

/// Of one sample. Channels vary fastest, and a row of a table is one pixel with a channel for each column.
struct Shape {
  std::size_t height = 1;
  std::size_t width = 1;
  std::size_t channels = 1;

  [[nodiscard]] std::size_t count() const { return height * width * channels; }
  [[nodiscard]] bool is_image() const { return height * width > 1; }
  [[nodiscard]] std::string text() const;
  friend bool operator==(Shape, Shape) = default;
};

/// The values of a set that a batch service holds. Methods wait for a service that is gone, and then throw Error.
class RemoteValues {
 public:
  virtual ~RemoteValues() = default;

  /// `to` has just the size of those rows of the source.
  virtual void read(std::span<const std::uint32_t> rows, std::span<std::byte> to) = 0;
  /// These two are those of strata.hpp, for the training set.
  virtual Part find_strata(std::string_view sharding, std::size_t clusters, std::uint64_t seed) = 0;
  virtual Part find_subclasses(const Part& part, std::uint64_t seed) = 0;
};

/// Samples' values, row after row, as bytes or as floats. Copies share the memory, which may be a mapped file.
struct Values {
  std::shared_ptr<const void> memory;
  Shape shape;
  bool are_floats = false;
  std::shared_ptr<RemoteValues> remote;  ///< In place of the memory.

  [[nodiscard]] std::size_t row_bytes() const { return shape.count() * (are_floats ? sizeof(float) : 1); }
  [[nodiscard]] const std::byte* row(std::size_t number) const {
    return static_cast<const std::byte*>(memory.get()) + number * row_bytes();
  }
};

struct Samples {
  Values values;
  Part rows;  ///< Each sample's number in its source. They rise, with gaps where some were held out.
  std::vector<std::uint32_t> labels;  ///< Empty if there are none.

  [[nodiscard]] std::size_t size() const { return rows.size(); }
  [[nodiscard]] const std::byte* row(std::size_t sample) const { return values.row(rows[sample]); }
  [[nodiscard]] Samples subset(std::span<const std::uint32_t> samples) const;
  /// Has the system read these from disk all at once, which is far faster than one fault after another.
  void fetch(std::span<const std::uint32_t> samples) const;
};

/// 0, 1, 2 and so on.
[[nodiscard]] Part every_sample(std::size_t count);
/// At most `wanted` of `count` samples, at even steps.
[[nodiscard]] Part evenly_spaced(std::size_t count, std::size_t wanted);

/// A network's input is `(value / scale - mean) / deviation`, with a mean and a deviation for each channel.
struct Normalisation {
  double scale = 1;
  std::vector<double> mean{0};
  std::vector<double> deviation{1};

  /// The same, as `value * factor - shift`.
  [[nodiscard]] std::vector<float> factors() const;
  [[nodiscard]] std::vector<float> shifts() const;
};

/// From at most 256 MiB of them. Images in bytes get the scale 255, and a channel that never varies the deviation 1.
[[nodiscard]] Normalisation measure(const Samples& samples);

}  // namespace paceline::data

#include "data/samples.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include <fmt/format.h>

namespace paceline::data {
namespace {

constexpr std::size_t measured_bytes = std::size_t{256} << 20;
// The system reads no more than a device's read-ahead for one request, and this is the usual one.
constexpr std::size_t fetch_bytes = std::size_t{128} << 10;
// The squares of so many bytes fit a signed 32-bit sum.
constexpr std::size_t max_block_rows = std::size_t{1} << 15;

// Sums the differences from the first sample, so that a large mean does not swamp a small variance. Every worker does
// this as it starts, so a block of bytes is summed in integers, which is several times as fast.
template <class Value, class Sum>
Normalisation measure_as(const Samples& samples, double scale) {
  const Shape shape = samples.values.shape;
  const Part chosen = evenly_spaced(samples.size(), measured_bytes / samples.values.row_bytes());
  const auto* first = reinterpret_cast<const Value*>(samples.row(0));
  std::vector<Value> origins(shape.count());
  for (std::size_t at = 0; at < origins.size(); ++at) origins[at] = first[at % shape.channels];
  std::vector<double> sums(shape.count());
  std::vector<double> squares(shape.count());
  const auto block_rows = std::min(1 + 8 * fetch_bytes / samples.values.row_bytes(), max_block_rows);
  for (std::size_t done = 0; done < chosen.size(); done += block_rows) {
    const auto block = std::span(chosen).subspan(done, std::min(block_rows, chosen.size() - done));
    samples.fetch(block);
    std::vector<Sum> block_sums(sums.size());
    std::vector<Sum> block_squares(sums.size());
    for (const auto sample : block) {
      const auto* row = reinterpret_cast<const Value*>(samples.row(sample));
      for (std::size_t at = 0; at < block_sums.size(); ++at) {
        const Sum difference = Sum{row[at]} - Sum{origins[at]};
        block_sums[at] += difference;
        block_squares[at] += difference * difference;
      }
    }
    std::ranges::transform(sums, block_sums, sums.begin(), std::plus());
    std::ranges::transform(squares, block_squares, squares.begin(), std::plus());
  }
  for (auto at = shape.channels; at < sums.size(); ++at) {
    sums[at % shape.channels] += sums[at];
    squares[at % shape.channels] += squares[at];
  }
  Normalisation result{scale, {}, {}};
  const auto count = static_cast<double>(chosen.size() * shape.height * shape.width);
  for (std::size_t channel = 0; channel < shape.channels; ++channel) {
    const double mean = sums[channel] / count;
    const double variance = squares[channel] / count - mean * mean;
    result.mean.push_back((origins[channel] + mean) / scale);
    result.deviation.push_back(variance > 1e-60 ? std::sqrt(variance) / scale : 1);  // Its inverse must be a float.
  }
  return result;
}

}  // namespace

std::string Shape::text() const {
  return is_image() ? fmt::format("{}x{}x{}", height, width, channels) : fmt::format("{} values", channels);
}

Samples Samples::subset(std::span<const std::uint32_t> samples) const {
  Samples result{values};
  for (const auto sample : samples) {
    result.rows.push_back(rows[sample]);
    if (!labels.empty()) result.labels.push_back(labels[sample]);
  }
  return result;
}

void Samples::fetch(std::span<const std::uint32_t> samples) const {
  if (values.remote) return;
  const auto page = static_cast<std::uintptr_t>(::sysconf(_SC_PAGESIZE));
  for (auto next = samples.begin(); next != samples.end();) {
    const std::byte* start = row(*next++);
    const std::byte* end = start + values.row_bytes();
    for (; next != samples.end() && row(*next) >= end && row(*next) < end + page; ++next) {
      end = row(*next) + values.row_bytes();
    }
    for (start -= reinterpret_cast<std::uintptr_t>(start) % page; start < end; start += fetch_bytes) {
      ::madvise(const_cast<std::byte*>(start), std::min<std::size_t>(end - start, fetch_bytes), MADV_WILLNEED);
    }
  }
}

Part every_sample(std::size_t count) {
  Part all(count);
  std::iota(all.begin(), all.end(), 0U);
  return all;
}

Part evenly_spaced(std::size_t count, std::size_t wanted) {
  Part chosen(std::min(count, wanted));
  for (std::size_t at = 0; at < chosen.size(); ++at) {
    chosen[at] = static_cast<std::uint32_t>((2 * at + 1) * count / (2 * chosen.size()));
  }
  return chosen;
}

std::vector<float> Normalisation::factors() const {
  std::vector<float> result(deviation.size());
  std::ranges::transform(deviation, result.begin(), [this](double one) { return 1 / (scale * one); });
  return result;
}

std::vector<float> Normalisation::shifts() const {
  std::vector<float> result(mean.size());
  std::ranges::transform(mean, deviation, result.begin(), std::divides());
  return result;
}

Normalisation measure(const Samples& samples) {
  if (samples.values.are_floats) return measure_as<float, double>(samples, 1);
  return measure_as<std::uint8_t, std::int32_t>(samples, samples.values.shape.is_image() ? 255 : 1);
}

}  // namespace paceline::data

#include "data/samples.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include <fmt/core.h>

namespace paceline::data {
namespace {

constexpr std::size_t measured_bytes = std::size_t{256} << 20;
// The system reads no more than a device's read-ahead for one request, and this is the usual one.
constexpr std::size_t fetch_bytes = std::size_t{128} << 10;

// Sums the differences from the first sample, so that a large mean does not swamp a small variance.
template <class Value>
Normalisation measure_as(const Samples& samples, double scale) {
  const Shape shape = samples.values.shape;
  const Part chosen = evenly_spaced(samples.size(), measured_bytes / samples.values.row_bytes());
  const auto* first = reinterpret_cast<const Value*>(samples.row(0));
  std::vector<double> origins(shape.count());
  for (std::size_t at = 0; at < origins.size(); ++at) origins[at] = first[at % shape.channels];
  std::vector<double> sums(shape.count());
  std::vector<double> squares(shape.count());
  const auto ahead = 1 + 8 * fetch_bytes / samples.values.row_bytes();
  for (std::size_t done = 0; done < chosen.size(); ++done) {
    if (done % ahead == 0) samples.fetch(std::span(chosen).subspan(done, std::min(ahead, chosen.size() - done)));
    const auto* row = reinterpret_cast<const Value*>(samples.row(chosen[done]));
    for (std::size_t at = 0; at < sums.size(); ++at) {
      const double difference = row[at] - origins[at];
      sums[at] += difference;
      squares[at] += difference * difference;
    }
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
  if (samples.values.are_floats) return measure_as<float>(samples, 1);
  return measure_as<std::uint8_t>(samples, samples.values.shape.is_image() ? 255 : 1);
}

}  // namespace paceline::data

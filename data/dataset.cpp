#include "data/dataset.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "base/errors.hpp"
#include "data/idx.hpp"
#include "data/sharding.hpp"

namespace paceline::data {
namespace {

namespace fs = std::filesystem;

// A dense first layer for more would have half a billion weights.
constexpr std::size_t max_sample_values = std::size_t{1} << 20;

// By name in lower case, without ".gz". Where a file lies beside its archive, as torchvision leaves it, one is kept.
using Listing = std::map<std::string, fs::path>;

Listing list_files(const fs::path& folder) {
  std::error_code error;
  Listing files;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    auto name = entry.path().filename().string();
    std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
    std::error_code unknown;
    if (name.starts_with('.') || entry.is_directory(unknown)) continue;
    if (name.ends_with(".gz")) {
      files.emplace(name.substr(0, name.size() - 3), entry.path());
    } else {
      files[name] = entry.path();
    }
  }
  if (error) {
    const bool packaged = folder.string().starts_with("/usr/share/datasets/fashion-mnist");
    throw input_error("cannot read the folder {}: {}{}", folder.string(), error.message(),
                      packaged ? "; install the package dataset-fashion-mnist" : "");
  }
  return files;
}

fs::path find_file(const fs::path& folder, const Listing& files, bool training, std::string_view content) {
  std::vector<fs::path> found;
  for (const auto& file : files) {
    const auto has = [&](std::string_view part) { return file.first.find(part) != std::string::npos; };
    const bool is_idx = file.first.ends_with("ubyte") || file.first.ends_with("idx");
    if (is_idx && has(content) && (training ? has("train") : has("t10k") || has("test"))) found.push_back(file.second);
  }
  if (found.empty()) {
    throw input_error("{} has no file {}-{}-idx{}-ubyte, plain or .gz", folder.string(), training ? "train" : "t10k",
                      content, content == "images" ? 3 : 1);
  }
  if (found.size() > 1) {
    throw input_error("{} holds both {} and {}; keep one data set in a folder", folder.string(),
                      found[0].filename().string(), found[1].filename().string());
  }
  return found.front();
}

// Height, width and channels.
using ImageShape = std::array<std::size_t, 3>;

Samples read_samples(const fs::path& image_file, const fs::path& label_file, ImageShape& shape) {
  IdxArray images = read_idx(image_file);
  const IdxArray labels = read_idx(label_file);
  if (images.shape.size() < 2) throw input_error("{} has one dimension, so it holds no images", image_file.string());
  if (labels.values.size() != labels.shape[0])
    throw input_error("{} holds more than a label a sample", label_file.string());
  if (images.shape[0] != labels.shape[0]) {
    throw input_error("{} holds {} images, but {} holds {} labels", image_file.string(), images.shape[0],
                      label_file.string(), labels.shape[0]);
  }
  if (images.values.size() / images.shape[0] > max_sample_values) {
    throw input_error("{} has images of more than {} values", image_file.string(), max_sample_values);
  }
  shape = {1, 1, 1};
  std::copy(images.shape.begin() + 1, images.shape.end(), shape.begin());
  return {std::move(images.values), {labels.values.begin(), labels.values.end()}};
}

// Takes samples at even steps through a deck that is sorted by class.
void hold_out(Dataset& dataset, double share) {
  const Samples all = std::exchange(dataset.train, {});
  const auto count = static_cast<std::size_t>(std::llround(share * static_cast<double>(all.size())));
  if (count == 0 || count == all.size()) {
    throw input_error("a validation share of {} of {} samples leaves one side with none", share, all.size());
  }
  const Part deck = deal(all.labels, "stratified", 1, 0).front();
  std::vector<bool> is_held(all.size());
  for (std::size_t card = 0; card < count; ++card) is_held[deck[(2 * card + 1) * all.size() / (2 * count)]] = true;
  for (std::size_t sample = 0; sample < all.size(); ++sample) {
    Samples& to = is_held[sample] ? dataset.validation : dataset.train;
    const auto image = std::span(all.pixels).subspan(sample * dataset.sample_values(), dataset.sample_values());
    to.pixels.insert(to.pixels.end(), image.begin(), image.end());
    to.labels.push_back(all.labels[sample]);
  }
}

void measure_pixels(Dataset& dataset) {
  std::uint64_t sum = 0;
  std::uint64_t squares = 0;
  for (const std::uint64_t pixel : dataset.train.pixels) {
    sum += pixel;
    squares += pixel * pixel;
  }
  const auto count = static_cast<double>(dataset.train.pixels.size());
  const double mean = static_cast<double>(sum) / count;
  const double variance = static_cast<double>(squares) / count - mean * mean;
  dataset.mean = mean / 255;
  dataset.deviation = variance > 0 ? std::sqrt(variance) / 255 : 1;
}

}  // namespace

Dataset load_dataset(const fs::path& folder, double validation) {
  const Listing files = list_files(folder);
  const std::array paths{find_file(folder, files, true, "images"), find_file(folder, files, true, "labels"),
                         find_file(folder, files, false, "images"), find_file(folder, files, false, "labels")};
  ImageShape shape{};
  ImageShape test_shape{};
  Dataset dataset{read_samples(paths[0], paths[1], shape), read_samples(paths[2], paths[3], test_shape), shape[0],
                  shape[1], shape[2]};
  if (test_shape != shape) {
    throw input_error("the images of {} are {}x{}x{}, but those of {} are {}x{}x{}", paths[2].string(), test_shape[0],
                      test_shape[1], test_shape[2], paths[0].string(), shape[0], shape[1], shape[2]);
  }
  dataset.classes = 1 + std::max(std::ranges::max(dataset.train.labels), std::ranges::max(dataset.test.labels));
  if (validation > 0) hold_out(dataset, validation);
  measure_pixels(dataset);
  return dataset;
}

}  // namespace paceline::data

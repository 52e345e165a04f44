#include <algorithm>

#include "base/errors.hpp"
#include "data/readers/formats.hpp"
#include "data/readers/picture.hpp"

namespace paceline::data {
namespace {

// The commonest size, in colour if any is.
Shape usual_shape(const Source& source) {
  std::map<std::pair<std::size_t, std::size_t>, std::size_t> times;
  std::size_t channels = 1;
  for (const Entry& file : source.files) {
    const Shape shape = read_picture(file, true).shape;
    ++times[{shape.height, shape.width}];
    channels = std::max(channels, shape.channels);
  }
  const auto [height, width] = std::ranges::max_element(times, {}, [](const auto& size) { return size.second; })->first;
  const Shape usual{height, width, channels};
  if (usual.count() <= max_sample_values) return usual;
  throw input_error("the images of {} are {}, which is past the limit of {} values; set data.shape, as to [64, 64, {}]",
                    source.folder.string(), usual.text(), max_sample_values, channels);
}

}  // namespace

void read_images(const Source& source, Collector& to) {
  const auto& wanted = to.wishes().layout.shape;
  const Shape shape = wanted ? *wanted : usual_shape(source);
  if (shape.channels != 1 && shape.channels != 3) {
    throw input_error("{} holds images, which have 1 or 3 channels and cannot become {}", source.folder.string(),
                      shape.text());
  }
  to.begin(source.folder.string(), shape);
  std::vector<const Entry*> changed;
  for (const Entry& file : source.files) {
    const auto within = file.path.lexically_relative(source.folder);
    if (to.wishes().needs_labels && !within.has_parent_path()) {
      throw input_error("{} has no label; put each image in a folder that is named after its class", file.name());
    }
    Picture picture = read_picture(file);
    if (picture.shape != shape) {
      picture = scaled(picture, shape);
      changed.push_back(&file);
    }
    to.add(picture.pixels);
    if (to.wishes().needs_labels) to.add_label(within.begin()->string());
  }
  if (changed.empty()) return;
  to.note(Severity::info,
          fmt::format("{} of {} images, such as {}, have another size or other colours, and are brought to {}",
                      changed.size(), source.files.size(), changed.front()->name(), shape.text()));
}

}  // namespace paceline::data

#include "data/readers/layout.hpp"

#include <nlohmann/json.hpp>

#include "base/errors.hpp"

namespace paceline::data {
namespace {

using Json = nlohmann::json;

Json json_of(const Column& column) {
  Json json{{"name", column.name}, {"place", column.place}};
  if (!column.categories.empty()) json["categories"] = column.categories;
  if (column.fill) json["fill"] = *column.fill;
  if (column.marks_missing) json["marks_missing"] = true;
  return json;
}

Column column_of(const Json& json) {
  return {json.at("name"), json.at("place"), json.value("categories", std::vector<std::string>()),
          json.contains("fill") ? std::optional(json["fill"].get<double>()) : std::nullopt,
          json.value("marks_missing", false)};
}

bool is_sound(const Layout& layout) {
  const Shape shape = layout.shape.value_or(Shape());
  if (std::max({shape.channels, shape.height, shape.width}) > max_sample_values) return false;
  std::size_t values = 0;
  for (const Column& column : layout.columns) {
    if (layout.width > 0 && (column.place >= layout.width || column.place == layout.label_place)) return false;
    values += column.values();
  }
  return shape.count() - 1 < max_sample_values && (values == 0 || values == shape.count()) &&
         (layout.offsets.empty() || (layout.offsets.size() == shape.count() && !shape.is_image())) &&
         (layout.width == 0 || (layout.label_place < layout.width && values > 0));
}

}  // namespace

std::vector<double> offsets_for(std::span<const Range> ranges) {
  std::vector<double> offsets(ranges.size());
  std::ranges::transform(ranges, offsets.begin(), &Range::offset);
  return std::ranges::count(offsets, 0) == std::ssize(offsets) ? std::vector<double>() : offsets;
}

std::string text_of(const Layout& layout) {
  Json json{{"label", layout.label}};
  if (const auto& shape = layout.shape) json["shape"] = {shape->height, shape->width, shape->channels};
  for (const Column& column : layout.columns) json["columns"].push_back(json_of(column));
  if (layout.first_index) json["first_index"] = *layout.first_index;
  if (!layout.offsets.empty()) json["offsets"] = layout.offsets;
  if (layout.width > 0) {
    json.update({{"width", layout.width},
                 {"label_place", layout.label_place},
                 {"has_numbers_as_labels", layout.has_numbers_as_labels},
                 {"left_out", layout.left_out}});
  }
  if (layout.is_version_1) json["is_version_1"] = true;
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Layout layout_of(std::string_view text) {
  Layout layout;
  try {
    const auto json = Json::parse(text);
    const auto [height, width, channels] = json.at("shape").get<std::array<std::size_t, 3>>();
    layout = {.shape = Shape{height, width, channels},
              .label = json.at("label"),
              .offsets = json.value("offsets", layout.offsets),
              .width = json.value("width", layout.width),
              .label_place = json.value("label_place", layout.label_place),
              .has_numbers_as_labels = json.value("has_numbers_as_labels", false),
              .left_out = json.value("left_out", layout.left_out),
              .is_version_1 = json.value("is_version_1", false)};
    if (json.contains("columns"))
      std::ranges::transform(json["columns"], std::back_inserter(layout.columns), column_of);
    if (json.contains("first_index")) layout.first_index = json["first_index"].get<std::size_t>();
  } catch (const Json::exception&) {
    throw input_error("its layout is damaged");
  }
  if (!is_sound(layout)) throw input_error("its layout does not fit its shape, or is past the limits");
  return layout;
}

}  // namespace paceline::data

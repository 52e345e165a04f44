#pragma once

#include <span>
#include <string>
#include <vector>

/// Pictures as inline SVG. Their colours come from the page's style, by class. Texts are given plain.
namespace paceline::chart {

struct Line {
  std::string name;
  std::string style;
  std::vector<std::pair<double, double>> points;
};

/// A vertical line.
struct Flag {
  double x = 0;
  std::string style;
  std::string text;
};

struct Bar {
  std::string label;
  double height = 0;
  std::string text;  ///< Shown under the pointer.
};

[[nodiscard]] std::string lines(std::string_view title, std::string_view x_name, std::span<const Line> lines,
                                std::span<const Flag> flags, bool from_zero = false);
[[nodiscard]] std::string bars(std::string_view title, std::string_view x_name, std::span<const Bar> bars);

}  // namespace paceline::chart

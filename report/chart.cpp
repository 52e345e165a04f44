#include "report/chart.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "report/phrases.hpp"

namespace paceline::chart {
namespace {

// The plot's edges, in a picture of 480 by 230.
constexpr double left_edge = 52;
constexpr double right_edge = 462;
constexpr double top_edge = 12;
constexpr double bottom_edge = 192;
constexpr std::size_t max_dotted_points = 40;

// A range that ends on round numbers, and where it lies in the picture.
class Axis {
 public:
  Axis(double least, double most, double from, double to) : from_(from), to_(to) {
    const double size = std::max({std::abs(least), std::abs(most), 1e-290});
    if (most - least < 1e-6 * size) {
      const double margin = least == 0 && most == 0 ? 1 : 0.1 * size;
      least -= least == 0 ? 0 : margin;
      most += margin;
    }
    const double rough = (most - least) / 5;
    const double power = std::pow(10, std::floor(std::log10(rough)));
    step_ = power * (rough <= power ? 1 : rough <= 2 * power ? 2 : rough <= 5 * power ? 5 : 10);
    first_ = std::floor(least / step_);
    steps_ = std::max(std::ceil(most / step_) - first_, 1.0);
  }

  [[nodiscard]] double place(double value) const { return from_ + (value / step_ - first_) / steps_ * (to_ - from_); }
  [[nodiscard]] std::vector<double> ticks() const {
    std::vector<double> values;
    for (int tick = 0; tick <= steps_; ++tick) values.push_back((first_ + tick) * step_);
    return values;
  }

 private:
  double from_;
  double to_;
  double step_ = 1;
  double first_ = 0;  // In steps.
  double steps_ = 1;
};

std::string tick_text(double value) {
  const double size = std::abs(value);
  if (size >= 1e12 || size < 1e3) return fmt::format("{:.7g}", value);
  if (size >= 1e9) return fmt::format("{:.7g}G", value / 1e9);
  return size >= 1e6 ? fmt::format("{:.7g}M", value / 1e6) : fmt::format("{:.7g}k", value / 1e3);
}

std::string x_label(double place, std::string_view text) {
  return fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{}</text>)", place, bottom_edge + 15,
                     html_text(text));
}

std::string figure(std::string_view title, std::string_view x_name, const Axis& y, std::string_view content) {
  std::string grid;
  for (const double tick : y.ticks()) {
    grid += fmt::format(R"(<path class="grid" d="M{} {:.1f}H{}"/><text x="{}" y="{:.1f}" text-anchor="end">{}</text>)",
                        left_edge, y.place(tick), right_edge, left_edge - 6, y.place(tick) + 4, tick_text(tick));
  }
  return fmt::format(R"(<figure><figcaption>{0}</figcaption><svg viewBox="0 0 480 230" role="img" aria-label="{0}, )"
                     R"(against {1}">{2}{3}<text x="{4}" y="225" text-anchor="middle">{1}</text></svg></figure>)"
                     "\n",
                     html_text(title), html_text(x_name), grid, content, (left_edge + right_edge) / 2);
}

std::string drawn(const Line& line, const Axis& x, const Axis& y) {
  std::string path;
  std::string dots;
  for (const auto& [across, up] : line.points) {
    path += fmt::format("{:.1f},{:.1f} ", x.place(across), y.place(up));
    if (line.points.size() > max_dotted_points) continue;
    dots += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.5"><title>{:.5g}</title></circle>)", x.place(across),
                        y.place(up), up);
  }
  return fmt::format(R"(<g class="{}"><title>{}</title><polyline points="{}"/>{}</g>)", line.style,
                     html_text(line.name), path, dots);
}

}  // namespace

std::string lines(std::string_view title, std::string_view x_name, std::span<const Line> lines,
                  std::span<const Flag> flags, bool from_zero) {
  double widest = 0;
  double lowest = HUGE_VAL;
  double highest = -HUGE_VAL;
  for (const Line& line : lines) {
    for (const auto& [across, up] : line.points) {
      widest = std::max(widest, across);
      lowest = std::min(lowest, up);
      highest = std::max(highest, up);
    }
  }
  if (lowest > highest) return "";
  if (from_zero) lowest = std::min(lowest, 0.0);
  for (const Flag& flag : flags) widest = std::max(widest, flag.x);
  const Axis x(0, widest, left_edge, right_edge);
  const Axis y(lowest, highest, bottom_edge, top_edge);
  std::string content;
  for (const double tick : x.ticks()) content += x_label(x.place(tick), tick_text(tick));
  for (const Flag& flag : flags) {
    content += fmt::format(R"(<path class="flag {}" d="M{:.1f} {}V{}"><title>{}</title></path>)", flag.style,
                           x.place(flag.x), top_edge, bottom_edge, html_text(flag.text));
  }
  for (const Line& line : lines) content += drawn(line, x, y);
  return figure(title, x_name, y, content);
}

std::string bars(std::string_view title, std::string_view x_name, std::span<const Bar> bars) {
  if (bars.empty()) return "";
  const Axis y(0, std::ranges::max(bars, {}, &Bar::height).height, bottom_edge, top_edge);
  const double width = (right_edge - left_edge) / std::max(static_cast<double>(bars.size()), 4.0);
  std::string content;
  double start = left_edge;
  for (const Bar& bar : bars) {
    content += fmt::format(R"(<rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}"><title>{}</title></rect>)",
                           start + 0.1 * width, y.place(bar.height), 0.8 * width, bottom_edge - y.place(bar.height),
                           html_text(bar.text));
    content += x_label(start + width / 2, bar.label);
    start += width;
  }
  return figure(title, x_name, y, content);
}

}  // namespace paceline::chart

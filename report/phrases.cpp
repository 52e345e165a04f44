#include "report/phrases.hpp"

#include <array>

#include <fmt/format.h>

namespace paceline {
namespace {

std::string with_unit(double value, std::string_view unit) {
  return fmt::format("{:.{}f} {}", value, value < 9.95 && value != 0 ? 1 : 0, unit);
}

}  // namespace

std::string html_text(std::string_view text) {
  std::string safe;
  for (const char letter : text) {
    if (std::string_view("&<>\"'").find(letter) != std::string_view::npos) {
      safe += fmt::format("&#{};", static_cast<int>(letter));
    } else {
      safe += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
    }
  }
  return safe;
}

std::string percent_text(double share) { return fmt::format("{:.0f}%", 100 * share); }

std::string time_text(std::chrono::duration<double> time) {
  const double seconds = time.count();
  if (seconds > 0 && seconds < 0.9995e-3) return with_unit(seconds * 1e6, "µs");
  if (seconds > 0 && seconds < 0.9995) return with_unit(seconds * 1e3, "ms");
  if (seconds < 600) return with_unit(seconds, "s");
  return seconds < 7200 ? with_unit(seconds / 60, "min") : with_unit(seconds / 3600, "h");
}

std::string bytes_text(double bytes) {
  constexpr std::array units{"kB", "MB", "GB", "TB", "PB"};
  std::size_t unit = 0;
  double amount = bytes / 1000;
  for (; unit + 1 < units.size() && amount >= 999.5; ++unit) amount /= 1000;
  return with_unit(amount, units.at(unit));
}

std::string count_text(std::uint64_t count) { return fmt::format("{}", fmt::group_digits(count)); }

}  // namespace paceline

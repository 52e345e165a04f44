#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

/// Texts and numbers as the report writes them.
namespace paceline {

/// Safe between tags and in a quoted attribute.
[[nodiscard]] std::string html_text(std::string_view text);

[[nodiscard]] std::string percent_text(double share);
[[nodiscard]] std::string time_text(std::chrono::duration<double> time);
[[nodiscard]] std::string bytes_text(double bytes);
/// With commas between thousands.
[[nodiscard]] std::string count_text(std::uint64_t count);

}  // namespace paceline

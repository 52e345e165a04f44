#pragma once

#include <toml++/toml.h>

#include "train/job/settings.hpp"

/// A setting's value, from and to TOML.
namespace paceline::train {

constexpr std::int64_t job_version = 1;

[[nodiscard]] inline std::string_view section_of(std::string_view key) { return key.substr(0, key.find('.')); }

/// Throws Error, which lacks only the place in the file.
void set_value(const Setting& setting, const toml::node& node);
/// As the table's "value". A string needs no quotes, and what is no TOML value is passed on as a string, to be refused
/// by its setting.
[[nodiscard]] toml::table parse_value(const Setting& setting, std::string_view text);

/// On one line, as TOML writes it.
[[nodiscard]] std::string shown(const toml::node& node);
/// The end of an error about `word`, or nothing.
[[nodiscard]] std::string suggestion(std::string_view word, std::span<const std::string_view> candidates);

}  // namespace paceline::train

#pragma once

#include <paceline/log.hpp>

#include "data/readers/header.hpp"
#include "data/readers/layout.hpp"
#include "data/readers/stream.hpp"

namespace paceline::data {

/// What a table's label is to be.
enum class Target : std::uint8_t { classes, number };

[[nodiscard]] bool is_missing_label(std::string_view cell, const Layout& layout);
/// The names by which a Table is to know its header.
[[nodiscard]] KnownNames known_names(const Wishes& wishes, Target target);

/// Reads all of a table, which may be in parts, and decides what its label and inputs are. It logs what it guesses,
/// changes or leaves out. Throws Error where it would have to choose.
[[nodiscard]] Layout infer_layout(std::span<const Entry> parts, const Wishes& wishes, Target target,
                                  const LogSink& log);

/// Only the first of those decisions, among `columns`.
[[nodiscard]] std::size_t find_label(const Entry& file, const Wishes& wishes, std::span<const std::size_t> columns,
                                     const LogSink& log);

}  // namespace paceline::data

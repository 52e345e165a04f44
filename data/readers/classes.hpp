#pragma once

#include <map>

#include <paceline/log.hpp>

#include "data/readers/layout.hpp"

namespace paceline::data {

/// The same for all spellings of a class: texts that fold alike, or equal whole numbers. Other numbers count as
/// written, since 1.1 and 1.10 may be two sections.
[[nodiscard]] std::string class_key(std::string_view label);

/// The classes of labels, which come with their counts, each under its commonest spelling. Whole numbers from 0 stand
/// for themselves. Other numbers go by their size, and texts by their keys. It logs spellings that became one.
[[nodiscard]] std::vector<std::string> classes_of(const std::map<std::string, std::size_t>& labels,
                                                  const Layout& layout, const std::string& origin, const LogSink& log);

/// The place among `classes` of each label, if it has one.
[[nodiscard]] std::vector<std::optional<std::uint32_t>> find_classes(std::span<const std::string> labels,
                                                                     std::span<const std::string> classes,
                                                                     const Layout& layout);

}  // namespace paceline::data

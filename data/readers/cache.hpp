#pragma once

#include "data/readers/collector.hpp"
#include "data/readers/sources.hpp"

namespace paceline::data {

/// Reads a source into `spool`, and maps that. Throws Error.
[[nodiscard]] Contents convert(const Source& source, const Wishes& wishes, Spool& spool);

/// What convert_once() has left for these arguments, if anything.
[[nodiscard]] std::optional<Contents> converted(const Source& source, const Wishes& wishes);

/// convert(), but once for all processes and runs, which then map one file; docs/reference/data.md says where. It logs
/// only what it does to the cache, and not the notes.
[[nodiscard]] Contents convert_once(const Source& source, const Wishes& wishes, const LogSink& log);

}  // namespace paceline::data

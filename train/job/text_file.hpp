#pragma once

#include <filesystem>
#include <string>

namespace paceline::train {

/// Reads a small text file as UTF-8 with LF line ends, however an editor saved it: with a byte-order mark, as UTF-16,
/// or with CR or CRLF. Throws Error, naming the file, if it cannot be read or is past 1 MiB, or a line past 8 KiB.
[[nodiscard]] std::string read_text_file(const std::filesystem::path& path);

}  // namespace paceline::train

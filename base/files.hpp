#pragma once

#include <filesystem>
#include <functional>
#include <ostream>
#include <string_view>

#include <paceline/error.hpp>

namespace paceline {

/// With the cause that errno has.
[[nodiscard]] Error write_error(const std::filesystem::path& path);

/// The file appears whole or not at all. Throws Error.
void replace_file(const std::filesystem::path& path, const std::function<void(std::ostream&)>& write);

/// Throws Error unless `out` names a new or empty file in a folder that exists, or one that starts as ours do.
void require_replaceable(const std::filesystem::path& out, std::string_view start);

}  // namespace paceline

#pragma once

#include <filesystem>
#include <functional>
#include <ostream>
#include <string_view>

namespace paceline::app {

/// Throws Error unless --out names a new or empty file in a folder that exists, or one that starts as ours do.
void require_replaceable(const std::filesystem::path& out, std::string_view start);

/// To standard output. Throws Error if that does not take it all.
void print_result(const std::function<void(std::ostream&)>& write);

}  // namespace paceline::app

#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace paceline {

enum class Severity : std::uint8_t { info, warning };

/// Receives one line at a time, on the executor of the role that was given it. The library itself never prints.
using LogSink = std::function<void(Severity, std::string_view)>;

}  // namespace paceline

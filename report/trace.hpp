#pragma once

#include <ostream>

#include "report/account.hpp"

namespace paceline {

/// What every trace starts with.
constexpr std::string_view trace_start = R"({"otherData":{"generator":"paceline"},)";

/// In the Trace Event Format, which Perfetto opens.
void write_trace(std::ostream& file, const History& history, const Account& account);

}  // namespace paceline

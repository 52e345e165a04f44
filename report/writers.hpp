#pragma once

#include <ostream>
#include <span>

#include "report/account.hpp"

namespace paceline {

/// What every page starts with.
constexpr std::string_view page_start = "<!doctype html>\n<!-- A report of Paceline's. -->\n";
/// So many have a colour of their own.
constexpr std::size_t max_runs_on_a_page = 10;

/// One HTML file with no script, which loads nothing.
void write_page(std::ostream& file, std::span<const Account> runs);

/// What every trace starts with.
constexpr std::string_view trace_start = R"({"otherData":{"generator":"paceline"},)";

/// In the Trace Event Format, which Perfetto opens.
void write_trace(std::ostream& file, const History& history, const Account& account);

}  // namespace paceline

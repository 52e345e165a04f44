#pragma once

#include "report/account.hpp"

namespace paceline {

/// What held a run back, in plain text.
struct Finding {
  std::string headline;
  std::string evidence;
  std::string advice;                  ///< May be empty.
  std::vector<std::string> incidents;  ///< Switches, losses and dropped pushes.
};

[[nodiscard]] Finding verdict_on(const Account& account);
/// One of its incidents, if there are any such lines.
[[nodiscard]] std::string warning_of_bad_lines(const Account& account);

}  // namespace paceline

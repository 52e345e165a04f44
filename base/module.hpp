#pragma once

#include <string>

namespace paceline {

/// Loads libpaceline_<name>.so and returns the address of its symbol `entry`, or throws with the loader's reason.
/// Looks in the folders of $PACELINE_MODULE_DIR, a list like PATH, if that is set; otherwise in ../lib/paceline from
/// the program, then where the system looks for libraries. A module is never unloaded, since the objects that it made
/// point into it.
[[nodiscard]] void* load_module(const std::string& name, const char* entry);

}  // namespace paceline

#pragma once

#include <filesystem>
#include <memory>
#include <span>

#include <paceline/plan.hpp>
#include <paceline/policy.hpp>

namespace paceline {

/// The user's policy that `consistency` names, or null if it names none. It is loaded only from among `allowed`, since
/// the name may have come over the network. Throws Error.
[[nodiscard]] std::unique_ptr<Policy> make_policy(const Consistency& consistency,
                                                  std::span<const std::filesystem::path> allowed);

}  // namespace paceline

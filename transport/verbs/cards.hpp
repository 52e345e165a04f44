#pragma once

#include <chrono>

#include "transport/verbs/survey.hpp"

namespace paceline::verbs {

inline constexpr std::string_view unsafe_fork_warning =
    "another library registered memory for RDMA before forks were made safe, so a fork may break a link; set "
    "RDMAV_FORK_SAFE=1";

/// Loads the module. Throws with the cause and the remedy if it cannot.
[[nodiscard]] std::unique_ptr<Provider> load_provider(const RdmaSettings& settings);

/// The cards of this host, as one role uses them.
class Cards {
 public:
  /// `settings` are completed. With `rank`, roles that have one link each take different ports.
  Cards(std::unique_ptr<Provider> provider, RdmaSettings settings, std::uint32_t rank,
        std::function<Machine()> machine = this_machine);

  [[nodiscard]] Provider& provider() { return *provider_; }
  [[nodiscard]] const RdmaSettings& settings() const { return settings_; }
  /// Never empty: it throws with the cause and the remedy instead.
  [[nodiscard]] const std::vector<Endpoint>& endpoints();
  /// For each link that this role opens.
  [[nodiscard]] std::uint32_t take_turn() { return turn_++; }

 private:
  std::unique_ptr<Provider> provider_;
  RdmaSettings settings_;
  std::uint32_t turn_;
  std::function<Machine()> machine_;
  std::vector<Endpoint> endpoints_;
  std::chrono::steady_clock::time_point surveyed_at_;
};

}  // namespace paceline::verbs

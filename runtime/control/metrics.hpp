#pragma once

#include "runtime/wire/role.hpp"

namespace paceline {

/// A coordinator's page for Prometheus. It has only numbers; docs/reference/metrics.md lists them.
class MetricsPage {
 public:
  MetricsPage(Role& coordinator, std::function<Status()> status) : role_(coordinator), status_(std::move(status)) {}

  /// For the job's first coordinator. Throws Error.
  void open(const std::string& address);
  /// For one that follows another, which may have been on another host, or be frozen and still hold the port.
  void reopen(const std::string& address, const std::string& own_host);
  void on_tick(Duration elapsed);

 private:
  void try_again();
  [[nodiscard]] std::string text();

  Role& role_;
  std::function<Status()> status_;
  std::vector<std::string> addresses_;  // To try, while there is no listener.
  Duration since_attempt_{};
  bool has_warned_ = false;
  std::uint64_t samples_ = 0;
  std::unique_ptr<Listener> listener_;
};

}  // namespace paceline

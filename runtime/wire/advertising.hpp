#pragma once

#include <paceline/options.hpp>

#include "transport/address.hpp"

namespace paceline {

/// How the others reach a process that is behind NAT, a port forwarder or a Kubernetes Service.
class Advertising {
 public:
  /// Of the ports in a row that a process may take: two for each thread of a shard, and a few for its other roles.
  static constexpr std::uint16_t most_ports = 64;

  /// Throws Error if Options::advertise, or its variable, is malformed.
  explicit Advertising(const Options& options);

  [[nodiscard]] bool is_set() const { return !outside_.host.empty(); }
  /// The first port for listeners to try, or 0 if any will do.
  [[nodiscard]] std::uint16_t first_port() const { return first_port_; }
  /// What to tell the others of a listener.
  [[nodiscard]] std::string of(const std::string& listening) const;
  /// Options::address for a further role of this process: the host of `address`, and a port that is free to take.
  [[nodiscard]] std::string beside(const std::string& address) const;

 private:
  Address outside_;
  std::uint16_t first_port_ = 0;
};

}  // namespace paceline

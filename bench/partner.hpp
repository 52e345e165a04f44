#pragma once

#include <memory>

#include "bench/order.hpp"

namespace paceline::bench {

/// A process that carries out an order, and that ends with this object.
class Partner {
 public:
  virtual ~Partner() = default;

  /// Waits for the address that it listens on.
  [[nodiscard]] virtual std::string address() = 0;
  /// Its share of the memory that it uses; 0 if it is on another host.
  [[nodiscard]] virtual double memory_bytes() const = 0;
};

/// Where partners run.
struct Site {
  std::string program;
  std::string remote;  ///< The address of a `--listen`; empty for this host.

  [[nodiscard]] std::unique_ptr<Partner> start(const Order& order) const;
  [[nodiscard]] Site here() const { return {program, ""}; }
};

/// Starts partners for one `--connect` after another, until it is stopped.
[[noreturn]] void serve_orders(const std::string& program, const std::string& address);

/// The proportional set size of "self" or of a pid, in which shared pages count once over all who map them.
[[nodiscard]] double memory_of(const std::string& process);

/// Tells whoever started this process.
void announce(const std::string& line);

}  // namespace paceline::bench

#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace paceline {

struct Address {
  std::string host;
  std::uint16_t port = 0;  ///< To a listener, 0 is any free port.

  /// Reads "host", "host:port", "::1" or "[::1]:port". An empty host is loopback. Throws Error.
  [[nodiscard]] static Address parse(std::string_view text);
  [[nodiscard]] std::string text() const;
  [[nodiscard]] bool is_numeric() const {
    return host.find(':') != std::string::npos || host.find_first_not_of("0123456789.") == std::string::npos;
  }
  /// Whether it stands for every address of the host.
  [[nodiscard]] bool is_wildcard() const { return host == "0.0.0.0" || host == "::"; }
};

/// `address`, with `host` in place of a wildcard.
[[nodiscard]] std::string with_wildcard_as(std::string_view address, const std::string& host);

}  // namespace paceline

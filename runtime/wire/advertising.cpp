#include "runtime/wire/advertising.hpp"

#include <algorithm>
#include <cstdlib>

#include "base/errors.hpp"

namespace paceline {

Advertising::Advertising(const Options& options) {
  const char* variable = std::getenv("PACELINE_ADVERTISE");
  const std::string text = options.advertise.empty() && variable != nullptr ? variable : options.advertise;
  if (text.empty()) return;
  outside_ = Address::parse(text);
  if (outside_.is_wildcard() || outside_.host.find_first_of(" \t\r\n/") != std::string::npos ||
      (text.starts_with(':') && !text.starts_with("::"))) {
    throw input_error("the address to advertise is '{}', but must be a HOST or HOST:PORT that others can dial", text);
  }
  if (outside_.port == 0) return;
  const auto own_port = Address::parse(options.address).port;
  first_port_ = own_port != 0 ? own_port : outside_.port;
  if (std::max(first_port_, outside_.port) > 65536 - most_ports) {
    throw input_error("the address to advertise is '{}', but its {} ports must end by 65535", text, most_ports);
  }
}

std::string Advertising::of(const std::string& listening) const {
  if (!is_set()) return listening;
  const auto port = Address::parse(listening).port;
  return Address{outside_.host, static_cast<std::uint16_t>(outside_.port + port - first_port_)}.text();
}

std::string Advertising::beside(const std::string& address) const {
  return address.empty() ? address : Address{Address::parse(address).host, first_port_}.text();
}

}  // namespace paceline

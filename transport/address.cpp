#include "transport/address.hpp"

#include <algorithm>
#include <charconv>

#include "base/errors.hpp"

namespace paceline {

Address Address::parse(std::string_view text) {
  std::string_view host = text;
  std::string_view rest;
  if (text.starts_with('[') && text.find(']') != std::string_view::npos) {
    host = text.substr(1, text.find(']') - 1);
    rest = text.substr(host.size() + 2);
  } else if (std::ranges::count(text, ':') == 1) {
    host = text.substr(0, text.find(':'));
    rest = text.substr(host.size());
  }
  Address address{.host = host.empty() ? "127.0.0.1" : std::string(host)};
  if (rest.empty()) return address;
  const char* end = rest.data() + rest.size();
  const auto parsed = std::from_chars(rest.data() + 1, end, address.port);
  if (rest.front() != ':' || parsed.ec != std::errc() || parsed.ptr != end) {
    throw input_error("'{}' is not an address: write HOST or HOST:PORT, with a port up to 65535", text);
  }
  return address;
}

std::string Address::text() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port) : fmt::format("[{}]:{}", host, port);
}

std::string with_wildcard_as(std::string_view address, const std::string& host) {
  Address parsed = Address::parse(address);
  if (parsed.is_wildcard()) parsed.host = host;
  return parsed.text();
}

}  // namespace paceline

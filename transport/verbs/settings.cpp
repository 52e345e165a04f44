#include "transport/verbs/settings.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <sstream>

#include <fmt/ranges.h>

#include "base/errors.hpp"

namespace paceline {

std::vector<RdmaSettings::Field> RdmaSettings::fields() {
  return {{"rdma.cards", &cards},
          {"rdma.all_cards", &all_cards},
          {"rdma.gid_index", &gid_index, 0, 255},
          {"rdma.traffic_class", &traffic_class, 0, 255},
          {"rdma.service_level", &service_level, 0, 15},
          {"rdma.pkey_index", &pkey_index, 0, 65535},
          {"rdma.ack_timeout", &ack_timeout, 1, 31},  // 0 would mean for ever.
          {"rdma.retry_count", &retry_count, 0, 7},
          {"rdma.relaxed_ordering", &relaxed_ordering},
          {"rdma.rdma_cm", &rdma_cm}};
}

namespace verbs {
namespace {

std::optional<std::int64_t> whole_number(std::string_view text) {
  std::int64_t number = 0;
  const auto* end = text.data() + text.size();
  const auto [stop, failure] = std::from_chars(std::to_address(text.begin()), end, number);
  return failure == std::errc() && stop == end ? std::optional(number) : std::nullopt;
}

/// A setting's value, or nothing if it is unset.
struct Text {
  std::string operator()(const std::string* text) const { return *text; }
  template <class Value>
  std::string operator()(const std::optional<Value>* value) const {
    return *value ? fmt::to_string(**value) : "";
  }
};

struct Assignment {
  void operator()(std::string* cards) const {
    (void)parse_cards(text);
    *cards = text;
  }

  void operator()(std::optional<std::int64_t>* target) const {
    const auto number = whole_number(text);
    if (!number || *number < field.least || *number > field.most) {
      throw input_error("it must be a whole number from {} to {}", field.least, field.most);
    }
    *target = number;
  }

  void operator()(std::optional<bool>* target) const {
    *target = text == "true" || text == "1";
    if (!**target && text != "false" && text != "0") throw input_error("it must be true, false, 1 or 0");
  }

  const RdmaSettings::Field& field;
  const std::string& text;
};

std::string variable_of(const RdmaSettings::Field& field) {
  auto variable = fmt::format("PACELINE_RDMA_{}", field.name());
  std::ranges::transform(variable, variable.begin(), [](unsigned char letter) { return std::toupper(letter); });
  return variable;
}

}  // namespace

std::vector<CardName> parse_cards(const std::string& list) {
  std::vector<CardName> names;
  std::istringstream items(list.empty() ? "" : list + ",");
  for (std::string item; std::getline(items >> std::ws, item, ',');) {
    const auto colon = item.find(':');
    const auto card = item.substr(0, colon);
    const auto port = colon == std::string::npos ? 0 : whole_number(item.substr(colon + 1)).value_or(0);
    if (card.empty() || card.find_first_of(" ^=") != std::string::npos ||
        (colon != std::string::npos && (port < 1 || port > 255))) {
      throw input_error("it must be a list of cards, each with or without a port from 1, such as mlx5_0,mlx5_1:2");
    }
    names.push_back({card, static_cast<std::uint32_t>(port)});
  }
  return names;
}

std::string canonical_pci_address(const std::string& address) {
  std::istringstream text(address);
  std::array<unsigned, 4> parts{};
  std::string marks(3, ' ');
  text >> std::hex >> parts[0] >> marks[0] >> parts[1] >> marks[1] >> parts[2] >> marks[2] >> parts[3];
  if (text.fail() || !text.eof() || marks != "::.") {
    throw input_error("rdma.near is '{}', but it must be a PCI address such as 0000:3b:00.0", address);
  }
  return fmt::format("{:04x}:{:02x}:{:02x}.{:x}", parts[0], parts[1], parts[2], parts[3]);
}

RdmaSettings completed(RdmaSettings settings) {
  for (const auto& field : settings.fields()) {
    std::string source(field.key);
    std::string text = std::visit(Text(), field.value);
    if (text.empty()) {
      source = variable_of(field);
      if (const char* value = std::getenv(source.c_str())) text = value;
    }
    try {
      if (!text.empty()) std::visit(Assignment{field, text}, field.value);
    } catch (const Error& error) {
      throw input_error("{} is '{}', but {}", source, text, error.what());
    }
  }
  if (!settings.near.empty()) settings.near = canonical_pci_address(settings.near);
  return settings;
}

std::string to_string(RdmaSettings settings) {
  std::vector<std::string> set;
  for (const auto& field : settings.fields()) {
    const auto text = std::visit(Text(), field.value);
    if (!text.empty()) set.push_back(fmt::format("{} = {}", field.name(), text));
  }
  return fmt::to_string(fmt::join(set, ", "));
}

}  // namespace verbs
}  // namespace paceline

#pragma once

#include <concepts>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include "base/errors.hpp"

/// Writes and reads a struct by the list in its `fields(archive, value)`. Numbers are little-endian, a sequence follows
/// its length, and an alternative follows its index.
namespace paceline::wire {

template <class T>
concept Number = (std::is_arithmetic_v<T> || std::is_enum_v<T>) && !std::same_as<T, bool>;

class Writer {
 public:
  template <class... Values>
  void operator()(const Values&... values) {
    (write(values), ...);
  }

  std::string bytes;

 private:
  template <class T>
  void write(const T& value) {
    if constexpr (Number<T>) {
      bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else if constexpr (!std::is_empty_v<T>) {
      fields(*this, const_cast<T&>(value));  // One list serves both directions; writing changes nothing.
    }
  }
  void write(bool value) { write(static_cast<std::uint8_t>(value)); }
  void write(const std::string& text) {
    write(std::uint64_t{text.size()});
    bytes += text;
  }
  template <class T>
  void write(const std::vector<T>& values) {
    write(std::uint64_t{values.size()});
    for (const auto& value : values) write(value);
  }
  template <class T>
  void write(const std::optional<T>& value) {
    write(value.has_value());
    if (value) write(*value);
  }
  template <class... T>
  void write(const std::variant<T...>& value) {
    write(static_cast<std::uint8_t>(value.index()));
    std::visit([this](const auto& alternative) { this->write(alternative); }, value);
  }
};

/// Throws Error on anything malformed, and allocates only in proportion to the bytes that it has read.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  template <class... Values>
  void operator()(Values&... values) {
    (read(values), ...);
  }
  void finish() const { require(rest_.empty()); }

 private:
  static void require(bool holds) {
    if (!holds) throw running_error("it sent a malformed message");
  }
  std::string_view take(std::uint64_t count) {
    require(count <= rest_.size());
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }
  template <class T>
  T next() {
    T value{};
    read(value);
    return value;
  }

  template <class T>
  void read(T& value) {
    if constexpr (Number<T>) {
      take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    } else if constexpr (!std::is_empty_v<T>) {
      fields(*this, value);
    }
  }
  void read(bool& value) { value = next<std::uint8_t>() != 0; }
  void read(std::string& text) { text = take(next<std::uint64_t>()); }
  template <class T>
  void read(std::vector<T>& values) {
    for (auto count = next<std::uint64_t>(); count > 0; --count) values.push_back(next<T>());
  }
  template <class T>
  void read(std::optional<T>& value) {
    value.reset();
    if (next<bool>()) value = next<T>();
  }
  template <class... T>
  void read(std::variant<T...>& value) {
    const auto wanted = next<std::uint8_t>();
    std::size_t index = 0;
    require(((index++ == wanted && (value = next<T>(), true)) || ...));
  }

  std::string_view rest_;
};

}  // namespace paceline::wire

#pragma once

#include <functional>
#include <optional>
#include <ranges>
#include <string>
#include <variant>
#include <vector>

#include <boost/pfr/core.hpp>
#include <paceline/plan.hpp>
#include <paceline/snapshot.hpp>

#include "base/errors.hpp"
#include "base/ids.hpp"

/// The one encoding of messages and of checkpoint files. A struct is its fields in order. Numbers are little-endian, a
/// sequence follows its length, an alternative follows its index, and ranks travel as runs.
namespace paceline::wire {

template <class T>
concept Number = (std::is_arithmetic_v<T> || std::is_enum_v<T>) && !std::same_as<T, bool>;
template <class T>
concept Numbers = std::ranges::contiguous_range<T> && Number<typename T::value_type>;
using Runs = std::vector<std::pair<std::uint32_t, std::uint32_t>>;  // Each is its first rank and its length.

// Stored files have these three in another order than the public structs.
template <class T>
void fields(auto& io, T& v) {
  if constexpr (std::same_as<const T, const TensorState>) {
    io(v.shape, v.steps, v.weights, v.slots);
  } else if constexpr (std::same_as<const T, const TableState>) {
    io(v.clock, v.samples, v.tensors);
  } else if constexpr (std::same_as<const T, const SparseState>) {
    io(v.clock, v.samples, v.width, v.keys, v.floats, v.integers, v.slots, v.steps);
    if (io.has_ages) io(v.ages, v.counts);
  } else if constexpr (requires { v.second; }) {
    io(v.first, v.second);
  } else if constexpr (!std::is_empty_v<T>) {
    std::apply(std::ref(io), boost::pfr::structure_tie(v));
  }
}

class Writer {
 public:
  explicit Writer(std::function<void(std::string_view)> sink) : sink_(std::move(sink)) {}
  void operator()(const auto&... values) { (write(values), ...); }

  static constexpr bool has_ages = true;

 private:
  template <class T>
  void write(const T& value) {
    if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
      sink_({reinterpret_cast<const char*>(&value), sizeof value});
    } else if constexpr (Numbers<T>) {
      write(std::uint64_t{value.size()});
      sink_({reinterpret_cast<const char*>(value.data()), value.size() * sizeof value[0]});
    } else if constexpr (std::ranges::range<T>) {
      write(std::uint64_t{value.size()});
      for (const auto& item : value) write(item);
    } else {
      fields(*this, value);
    }
  }
  template <class T>
  void write(const std::optional<T>& value) {
    value ? (*this)(true, *value) : write(false);
  }
  template <class... T>
  void write(const std::variant<T...>& value) {
    std::visit([&](const auto& chosen) { (*this)(static_cast<std::uint8_t>(value.index()), chosen); }, value);
  }
  void write(const Plugin& plugin) { (*this)(plugin.file_name(), plugin.settings()); }
  void write(const std::vector<Rank>& ranks) {
    Runs runs;
    for (const Rank rank : ranks) {
      if (runs.empty() || runs.back().first + runs.back().second != rank.value) runs.emplace_back(rank.value, 0);
      ++runs.back().second;
    }
    write(runs);
  }

  std::function<void(std::string_view)> sink_;
};

/// Reads `bytes` from `source`, and allocates only in proportion to those. Throws `complaint` on anything malformed.
class Reader {
 public:
  Reader(std::uint64_t bytes, std::function<void(std::span<char>)> source, const char* complaint)
      : left_(bytes), source_(std::move(source)), complaint_(complaint) {}

  void operator()(auto&... values) { (read(values), ...); }
  template <class T>
  [[nodiscard]] T next() {
    T value{};
    read(value);
    return value;
  }
  [[nodiscard]] bool at_end() const { return left_ == 0; }
  void require(bool holds) const {
    if (!holds) throw Error(complaint_);
  }

  bool has_ages = true;  ///< In sparse tables. Files lack them up to version 3.

 private:
  void take(void* to, std::size_t bytes) {
    require(bytes <= left_);
    left_ -= bytes;
    if (bytes > 0) source_({static_cast<char*>(to), bytes});
  }

  template <class T>
  void read(T& value) {
    if constexpr (Number<T>) {
      take(&value, sizeof value);
    } else if constexpr (Numbers<T>) {
      const auto count = next<std::uint64_t>();
      require(count <= left_ / sizeof value[0]);
      value.resize(count);
      take(value.data(), count * sizeof value[0]);
    } else if constexpr (std::ranges::range<T>) {
      for (std::uint64_t at = 0, count = next<std::uint64_t>(); at < count; require(value.size() == ++at)) {
        if constexpr (requires { typename T::mapped_type; }) {
          read(value[next<typename T::key_type>()]);
        } else {
          value.insert(value.end(), next<typename T::value_type>());
        }
      }
    } else {
      fields(*this, value);
    }
  }
  void read(bool& value) { value = next<std::uint8_t>() != 0; }
  template <class T>
  void read(std::optional<T>& value) {
    value = next<bool>() ? std::optional(next<T>()) : std::nullopt;
  }
  template <class... T>
  void read(std::variant<T...>& value) {
    auto before = next<std::uint8_t>();
    require(((before-- == 0 && (value.template emplace<T>(next<T>()), true)) || ...));
  }
  void read(Plugin& plugin) { plugin = std::make_from_tuple<Plugin>(next<std::pair<std::string, std::string>>()); }
  void read(std::vector<Rank>& ranks) {
    for (const auto& [first, count] : next<Runs>()) {
      require(ranks.size() + count <= max_workers);
      for (std::uint32_t at = 0; at < count; ++at) ranks.push_back(Rank{first + at});
    }
  }

  std::uint64_t left_;
  std::function<void(std::span<char>)> source_;
  const char* complaint_;
};

[[nodiscard]] std::string bytes_of(const auto& value) {
  std::size_t size = 0;
  Writer([&](std::string_view more) { size += more.size(); })(value);
  std::string bytes;
  bytes.reserve(size);
  Writer([&](std::string_view more) { bytes += more; })(value);
  return bytes;
}

template <class T>
[[nodiscard]] T value_in(std::string_view bytes) {
  const auto source = [&](std::span<char> to) { bytes.remove_prefix(bytes.copy(to.data(), to.size())); };
  Reader reader(bytes.size(), source, "it sent a malformed message");
  T value = reader.next<T>();
  reader.require(reader.at_end());
  return value;
}

}  // namespace paceline::wire

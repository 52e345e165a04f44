#include "data/readers/array_file.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstring>

#include "base/errors.hpp"
#include "data/readers/collector.hpp"
#include "data/readers/text.hpp"

namespace paceline::data {
namespace {

constexpr std::size_t max_dimensions = 4;
constexpr std::size_t max_header_bytes = std::size_t{1} << 16;
constexpr std::size_t max_text_bytes = 4096;
constexpr std::size_t max_row_bytes = 8 * max_sample_values;

// What follows 'key': in the header, which is a Python dictionary.
std::string_view after(std::string_view header, std::string_view key) {
  const auto at = header.find(fmt::format("'{}':", key));
  return at == std::string_view::npos ? "" : trimmed(header.substr(at + key.size() + 3));
}

bool take_count(std::string_view& text, std::size_t& count) {
  const auto [end, status] = std::from_chars(text.begin(), text.end(), count);
  text = {end, text.end()};
  return status == std::errc();
}

double from_half(std::uint64_t bits) {
  const auto exponent = static_cast<int>(bits >> 10 & 31);
  const auto fraction = static_cast<double>(bits & 1023);
  const double size = exponent == 31  ? NAN
                      : exponent == 0 ? std::ldexp(fraction, -24)
                                      : std::ldexp(1024 + fraction, exponent - 25);
  return bits >> 15 != 0 ? -size : size;
}

}  // namespace

ArrayFile::ArrayFile(const Entry& entry, const std::filesystem::path& scratch) : stream_(entry) {
  std::array<std::uint8_t, 4> magic{};
  read_header_bytes(std::as_writable_bytes(std::span(magic)));
  bool is_fortran = false;
  if (std::memcmp(magic.data(), "\x93NUM", 4) == 0) {
    is_fortran = read_numpy_header();
  } else if (magic[0] == 0 && magic[1] == 0) {
    read_idx_header(magic[2], magic[3]);
  } else {
    throw input_error("{} is not an IDX file or a NumPy array; fetch it again", name());
  }
  if (shape_.empty() || shape_.size() > max_dimensions) {
    throw input_error("{} has {} dimensions, but from 1 to {} are read", name(), shape_.size(), max_dimensions);
  }
  if (std::ranges::count(shape_, 0U) > 0) throw input_error("{} holds no data: one of its dimensions is 0", name());
  if (rows() > max_samples) throw input_error("{} claims more than the limit of {} samples", name(), max_samples);
  std::size_t row_bytes = item_bytes_;
  for (const auto extent : std::span(shape_).subspan(1)) {
    if (extent > max_row_bytes / row_bytes) {
      throw input_error("{} claims samples past the limit of {} values", name(), max_sample_values);
    }
    row_bytes *= extent;
  }
  row_.resize(row_bytes);
  if (is_fortran && row_values() > 1) spill(scratch);
}

void ArrayFile::read_header_bytes(std::span<std::byte> to) {
  if (stream_.read(to) < to.size()) {
    throw input_error("{} is truncated: it ends within its header; fetch it again", name());
  }
}

void ArrayFile::read_idx_header(std::uint8_t type, std::size_t dimensions) {
  constexpr std::array<std::pair<char, std::size_t>, 7> types{
      {{'u', 1}, {'i', 1}, {}, {'i', 2}, {'i', 4}, {'f', 4}, {'f', 8}}};
  if (type < 8 || type - 8U >= types.size() || type == 10) {
    throw input_error("{} is not an IDX file: there is no type 0x{:02x}", name(), type);
  }
  std::tie(kind_, item_bytes_) = types[type - 8U];
  is_big_endian_ = true;
  while (shape_.size() < dimensions) {
    std::array<std::uint8_t, 4> word{};
    read_header_bytes(std::as_writable_bytes(std::span(word)));
    std::size_t& extent = shape_.emplace_back();
    for (const auto byte : word) extent = extent << 8 | byte;
  }
}

// Returns whether it is in Fortran's order.
bool ArrayFile::read_numpy_header() {
  const auto damaged = [&] { return input_error("{} is damaged: its header is not NumPy's; fetch it again", name()); };
  std::array<char, 4> version{};
  read_header_bytes(std::as_writable_bytes(std::span(version)));
  if (version[0] != 'P' || version[1] != 'Y' || version[2] < 1 || version[2] > 3) throw damaged();
  std::uint32_t length = 0;
  read_header_bytes(std::as_writable_bytes(std::span(&length, 1)).first(version[2] == 1 ? 2 : 4));
  if (length > max_header_bytes) throw damaged();
  std::string header(length, '\0');
  read_header_bytes(std::as_writable_bytes(std::span(header)));

  const auto whole_type = after(header, "descr");
  auto type = whole_type.substr(std::min<std::size_t>(3, whole_type.size()));
  const bool has_size = whole_type.starts_with('\'') && take_count(type, item_bytes_) && type.starts_with('\'');
  kind_ = has_size ? whole_type[2] : 'O';
  is_big_endian_ = has_size && whole_type[1] == '>';
  if (kind_ == 'b') kind_ = 'u';
  const bool is_number = (kind_ == 'u' || kind_ == 'i' || (kind_ == 'f' && item_bytes_ > 1)) && item_bytes_ <= 8 &&
                         std::has_single_bit(item_bytes_);
  if (!is_number && !(holds_text() && item_bytes_ > 0 && item_bytes_ <= max_text_bytes)) {
    throw input_error("{} has the type {}; save numbers with astype('float32'), and labels with astype(str)", name(),
                      as_utf8(whole_type.substr(0, std::min<std::size_t>(whole_type.find(", 'fortran"), 40))));
  }
  item_bytes_ *= kind_ == 'U' ? 4 : 1;

  auto extents = after(header, "shape");
  if (!extents.starts_with('(')) throw damaged();
  for (extents.remove_prefix(1); !extents.starts_with(')');) {
    if (!take_count(extents, shape_.emplace_back())) throw damaged();
    extents.remove_prefix(std::min(extents.find_first_not_of("L, "), extents.size()));
  }
  const auto order = after(header, "fortran_order");
  if (!order.starts_with("True") && !order.starts_with("False")) throw damaged();
  return order.starts_with("True");
}

// The first dimension varies fastest there, so a page of the copy serves many rows in turn.
void ArrayFile::spill(const std::filesystem::path& scratch) {
  Spool spool = Spool::nameless(scratch);
  for (std::size_t row = 0; row < rows(); ++row) spool.append(std::as_bytes(next()));
  rows_read_ = 0;
  spilled_ = spool.map();
  spilled_offsets_ = {0};
  auto step = rows() * item_bytes_;
  for (const auto extent : std::span(shape_).subspan(1)) {
    std::vector<std::size_t> offsets;
    for (const auto offset : spilled_offsets_) {
      for (std::size_t at = 0; at < extent; ++at) offsets.push_back(offset + at * step);
    }
    spilled_offsets_ = std::move(offsets);
    step *= extent;
  }
}

std::span<const std::uint8_t> ArrayFile::next() {
  if (spilled_) {
    const auto* start = static_cast<const std::byte*>(spilled_.get()) + rows_read_++ * item_bytes_;
    for (std::size_t at = 0; at < spilled_offsets_.size(); ++at) {
      std::memcpy(&row_[at * item_bytes_], start + spilled_offsets_[at], item_bytes_);
    }
    return row_;
  }
  if (stream_.read(std::as_writable_bytes(std::span(row_))) < row_.size()) {
    throw input_error("{} is truncated: its header promises {} rows, but it holds {}; fetch it again", name(), rows(),
                      rows_read_);
  }
  if (++rows_read_ == rows()) stream_.require_end();
  return row_;
}

double ArrayFile::number(std::size_t at) const {
  std::uint64_t bits = 0;
  for (std::size_t byte = 0; byte < item_bytes_; ++byte) {
    bits = bits << 8 | row_[at * item_bytes_ + (is_big_endian_ ? byte : item_bytes_ - 1 - byte)];
  }
  const auto spare_bits = 64 - 8 * item_bytes_;
  if (kind_ == 'u') return static_cast<double>(bits);
  if (kind_ == 'i') return static_cast<double>(static_cast<std::int64_t>(bits << spare_bits) >> spare_bits);
  if (item_bytes_ == 2) return from_half(bits);
  return item_bytes_ == 4 ? std::bit_cast<float>(static_cast<std::uint32_t>(bits)) : std::bit_cast<double>(bits);
}

std::string ArrayFile::text(std::size_t at) const {
  if (!holds_text()) return fmt::format("{}", number(at));
  const std::string_view bytes(reinterpret_cast<const char*>(&row_[at * item_bytes_]), item_bytes_);
  const auto padded = kind_ == 'S' ? std::string(bytes) : as_utf8(bytes, is_big_endian_ ? "UTF-32BE" : "UTF-32LE");
  return std::string(trimmed(padded.c_str()));
}

}  // namespace paceline::data

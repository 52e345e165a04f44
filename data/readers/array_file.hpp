#pragma once

#include "data/readers/spool.hpp"
#include "data/readers/stream.hpp"

namespace paceline::data {

/// An array in a NumPy or an IDX file, which it tells apart by their first bytes. It is read along its first dimension.
/// Methods throw Error, naming the file.
class ArrayFile {
 public:
  /// An array in Fortran's order is first copied to a nameless file in `scratch`.
  ArrayFile(const Entry& entry, const std::filesystem::path& scratch);

  [[nodiscard]] const std::string& name() const { return stream_.name(); }
  [[nodiscard]] const std::vector<std::size_t>& shape() const { return shape_; }
  [[nodiscard]] std::size_t rows() const { return shape_.front(); }
  [[nodiscard]] std::size_t row_values() const { return row_.size() / item_bytes_; }
  [[nodiscard]] bool holds_text() const { return kind_ == 'U' || kind_ == 'S'; }
  [[nodiscard]] bool holds_bytes() const { return kind_ == 'u' && item_bytes_ == 1; }

  /// Moves to the next row, and returns its bytes in C's order.
  std::span<const std::uint8_t> next();
  /// Of the row's values.
  [[nodiscard]] double number(std::size_t at) const;
  [[nodiscard]] std::string text(std::size_t at) const;

 private:
  void read_header_bytes(std::span<std::byte> to);
  void read_idx_header(std::uint8_t type, std::size_t dimensions);
  [[nodiscard]] bool read_numpy_header();
  void spill(const std::filesystem::path& scratch);

  Stream stream_;
  std::vector<std::size_t> shape_;
  char kind_ = 'u';  // NumPy's letter.
  std::size_t item_bytes_ = 1;
  bool is_big_endian_ = false;
  std::vector<std::uint8_t> row_;
  std::size_t rows_read_ = 0;
  std::shared_ptr<const void> spilled_;
  std::vector<std::size_t> spilled_offsets_;  // Of the first row's values.
};

}  // namespace paceline::data

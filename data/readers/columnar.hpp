#pragma once

#include "data/readers/stream.hpp"

/// Parquet and Arrow files, as the cells that the same table would have in CSV.
namespace paceline::data {

enum class Columnar : std::uint8_t { none, parquet, arrow_file, arrow_stream };

/// By its first bytes, or else by its name, so that a damaged one is not taken for text.
[[nodiscard]] Columnar columnar_kind(const Entry& file);
[[nodiscard]] inline bool is_columnar(const Entry& file) { return columnar_kind(file) != Columnar::none; }

/// Takes the name of a column. A list or a struct that is not wanted gives one empty cell, as does what has no text.
using ColumnFilter = std::function<bool(const std::string&)>;

/// A list gives a column for each place, as `pixels[0]`, and a struct one for each field, as `address.town`.
class ColumnarFile {
 public:
  virtual ~ColumnarFile() = default;

  [[nodiscard]] virtual const std::vector<std::string>& names() const = 0;
  /// Returns false after the last row. A null is empty. Throws Error, naming the file.
  virtual bool next(std::vector<std::string>& cells) = 0;
};

}  // namespace paceline::data

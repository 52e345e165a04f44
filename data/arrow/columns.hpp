#pragma once

#include <arrow/type_fwd.h>

#include <optional>

#include "data/readers/columnar.hpp"

namespace paceline::data {

/// How one of Arrow's fields becomes the cells of a table's row.
class Columns {
 public:
  /// Of one value in an array, and of its first cell among all.
  struct Place {
    std::int64_t index = 0;
    std::size_t cell = 0;
  };
  /// The words follow the file's name and the row.
  struct Fault {
    std::size_t cell = 0;
    std::string what;
  };

  /// Throws Fault, as do the methods.
  Columns(std::string name, const arrow::DataType& type, const ColumnFilter& is_wanted, int depth = 0);

  /// Takes the length of each list from the first that is not null. Returns whether all are known by now.
  bool measure(const arrow::Array& outer);
  [[nodiscard]] std::size_t width() const;
  void add_names(const std::string& prefix, std::vector<std::string>& names) const;
  /// Leaves the cells of nulls as they are. The places rise.
  void fill(const arrow::Array& outer, std::vector<Place> places, std::span<std::string> cells) const;

 private:
  enum class Kind : std::uint8_t { text, skipped, list, fields, spark_vector };

  void fill_texts(const arrow::Array& array, std::span<const Place> places, std::span<std::string> cells) const;
  void fill_vectors(const arrow::StructArray& array, std::span<const Place> places, std::span<std::string> cells) const;
  void require_length(std::int64_t length, Place place) const;

  std::string name_;
  std::string suffix_;  // Of a struct's field.
  Kind kind_ = Kind::text;
  std::optional<std::size_t> length_;
  std::vector<Columns> parts_;
};

}  // namespace paceline::data

#pragma once

#include <memory>

#include "data/readers/columnar.hpp"

namespace paceline::data {

/// It holds one row group of Parquet, or one record batch of Arrow, at a time. Throws Error.
[[nodiscard]] std::unique_ptr<ColumnarFile> open_table_file(const Entry& file, const ColumnFilter& is_wanted);

}  // namespace paceline::data

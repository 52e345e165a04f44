#pragma once

#include <optional>
#include <string>
#include <string_view>

/// What the text of a table's cell stands for.
namespace paceline::data {

/// With a decimal point or comma. `true` and `false` are 1 and 0.
[[nodiscard]] std::optional<double> number_in_cell(std::string_view cell);
/// Empty, or `NA`, `?` and the like.
[[nodiscard]] bool is_missing(std::string_view cell);
/// The same, or a word such as `None` or `-`, which among texts could be a category.
[[nodiscard]] bool is_missing_number(std::string_view cell);
/// Whether it is a number with a currency, a percent sign, brackets or marks for thousands.
[[nodiscard]] bool is_formatted_number(std::string_view cell);
/// The same for all spellings of a category.
[[nodiscard]] std::string category_key(std::string_view cell);

}  // namespace paceline::data

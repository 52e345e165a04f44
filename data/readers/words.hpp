#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace paceline::data {

/// In lower case. A word is two or more letters and digits, with at least one letter and perhaps an apostrophe within.
[[nodiscard]] std::vector<std::string> words_in(std::string_view line);

/// Whether it is English and so common that it belongs to no topic.
[[nodiscard]] bool is_stop_word(std::string_view word);

}  // namespace paceline::data

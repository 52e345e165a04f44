#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace paceline::data {

/// ICU's name for it: the form of Unicode that its detector finds, or Windows-1252, in which spreadsheets save CSV.
[[nodiscard]] std::string encoding_of(std::string_view bytes);
[[nodiscard]] std::string as_utf8(std::string_view bytes, const std::string& encoding);
[[nodiscard]] inline std::string as_utf8(std::string_view bytes) { return as_utf8(bytes, encoding_of(bytes)); }

/// The same for texts that differ only in letter case, spacing, Unicode form or a full stop at the end. A gap between
/// digits counts.
[[nodiscard]] std::string folded(std::string_view text);
/// For keywords and file names, in ASCII.
[[nodiscard]] std::string lower(std::string_view text);
[[nodiscard]] std::string_view trimmed(std::string_view text);
/// In quotes, and cut short, for a message.
[[nodiscard]] std::string cited(std::string_view text);
/// With a decimal point, and nothing after it. NaN and infinity are numbers.
[[nodiscard]] std::optional<double> number_in(std::string_view text);

}  // namespace paceline::data

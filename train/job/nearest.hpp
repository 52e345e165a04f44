#pragma once

#include <span>
#include <string_view>

namespace paceline::train {

/// The candidate that `word` is most likely a slip for, or nothing if none is close. Of a dotted candidate, the part
/// after the dot may be what is close, as for a key that was put in the wrong section.
[[nodiscard]] std::string_view nearest(std::string_view word, std::span<const std::string_view> candidates);

}  // namespace paceline::train

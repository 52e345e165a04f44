#include "data/readers/text.hpp"

#include <unicode/normalizer2.h>
#include <unicode/uchar.h>
#include <unicode/ucsdet.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <span>

#include "data/readers/icu_status.hpp"

namespace paceline::data {
namespace {

constexpr std::int32_t cited_letters = 40;
// The detector gives UTF-8 and UTF-16 up to this for any text at all.
constexpr std::int32_t chance_confidence = 15;

}  // namespace

// The detector tells older encodings apart by the words of a language, so on a table its choice among them is chance.
std::string encoding_of(std::string_view bytes) {
  IcuStatus status;
  const icu::LocalUCharsetDetectorPointer detector(ucsdet_open(status));
  ucsdet_setText(detector.getAlias(), bytes.data(), static_cast<std::int32_t>(bytes.size()), status);
  std::int32_t count = 0;
  const UCharsetMatch** matches = ucsdet_detectAll(detector.getAlias(), &count, status);
  for (const UCharsetMatch* match : std::span(matches, static_cast<std::size_t>(count))) {
    const std::string_view name = ucsdet_getName(match, status);
    if (name.starts_with("UTF") && ucsdet_getConfidence(match, status) > chance_confidence) return std::string(name);
  }
  return "windows-1252";
}

std::string as_utf8(std::string_view bytes, const std::string& encoding) {
  std::string text;
  return icu::UnicodeString(bytes.data(), static_cast<std::int32_t>(bytes.size()), encoding.c_str()).toUTF8String(text);
}

std::string folded(std::string_view text) {
  IcuStatus status;
  const icu::Normalizer2* folding = icu::Normalizer2::getNFKCCasefoldInstance(status);
  status.require_success();
  const auto letters = folding->normalize(icu::UnicodeString::fromUTF8(text), status);
  icu::UnicodeString kept;
  for (std::int32_t at = 0; at < letters.length(); ++at) {
    if (u_isUWhiteSpace(letters[at]) == 0) {
      kept += letters[at];
    } else if (u_isdigit(kept[kept.length() - 1]) != 0 && u_isdigit(letters[at + 1]) != 0) {
      kept += u' ';
    }
  }
  if (kept.length() > 1 && kept[kept.length() - 1] == u'.') kept.truncate(kept.length() - 1);
  std::string result;
  return kept.toUTF8String(result);
}

std::string lower(std::string_view text) {
  std::string result(text);
  std::ranges::transform(result, result.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return result;
}

std::string_view trimmed(std::string_view text) {
  const auto is_blank = [](char letter) { return letter == ' ' || letter == '\t'; };
  while (!text.empty() && is_blank(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_blank(text.back())) text.remove_suffix(1);
  return text;
}

std::string cited(std::string_view text) {
  const auto whole = icu::UnicodeString::fromUTF8(text.substr(0, 8 * cited_letters));
  const auto end = whole.moveIndex32(0, cited_letters);
  std::string start;
  return fmt::format("'{}{}'", whole.tempSubString(0, end).toUTF8String(start), end < whole.length() ? "..." : "");
}

std::optional<double> number_in(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  double value = 0;
  const auto [end, status] = std::from_chars(text.begin(), text.end(), value);
  if (end != text.end() || status == std::errc::invalid_argument) return std::nullopt;
  return status == std::errc() ? value : std::strtod(std::string(text).c_str(), nullptr);  // Zero or infinity.
}

}  // namespace paceline::data

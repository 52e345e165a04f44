#include "data/readers/words.hpp"

#include <unicode/normalizer2.h>
#include <unicode/uchar.h>

#include <set>

#include "data/readers/icu_status.hpp"

namespace paceline::data {
namespace {

constexpr std::string_view stop_words =
    "about after again against all also always am an and any are aren't as at be because been before being between "
    "both "
    "but by can can't cannot could couldn't did didn't do does doesn't doing don't down during each even ever every "
    "few "
    "for from get gets got had has have haven't having he he's her here hers herself him himself his how i'd i'll i'm "
    "i've if in into is isn't it it's its itself just let let's like many may me might more most much must my myself "
    "never no nor not now of off on once one only or other our ours out over own said same say says shall she she's "
    "should so some still such than that that's the their theirs them themselves then there there's these they they're "
    "this those through to too under until up upon us very was wasn't we we're we've well were what what's when where "
    "which while who whom whose why will with without won't would wouldn't yet you you'd you'll you're you've your "
    "yours yourself";

}  // namespace

std::vector<std::string> words_in(std::string_view line) {
  IcuStatus status;
  const icu::Normalizer2* composing = icu::Normalizer2::getNFCInstance(status);
  status.require_success();
  const auto text = composing->normalize(icu::UnicodeString::fromUTF8(line), status) + u' ';
  std::vector<std::string> words;
  icu::UnicodeString word;
  std::size_t length = 0;
  bool has_letter = false;
  const auto ends_in_apostrophe = [&] { return word[word.length() - 1] == u'\''; };
  for (std::int32_t at = 0; at < text.length(); at = text.moveIndex32(at, 1)) {
    const UChar32 letter = text.char32At(at);
    const bool is_letter = u_isUAlphabetic(letter) != 0 || u_charType(letter) == U_NON_SPACING_MARK;
    if (is_letter || u_isdigit(letter) != 0) {
      word += u_tolower(letter);
      has_letter |= is_letter;
      ++length;
    } else if ((letter == u'\'' || letter == u'’') && length > 0 && !ends_in_apostrophe()) {
      word += u'\'';
    } else {
      if (ends_in_apostrophe()) word.truncate(word.length() - 1);
      if (length >= 2 && has_letter) word.toUTF8String(words.emplace_back());
      word.remove();
      length = 0;
      has_letter = false;
    }
  }
  return words;
}

bool is_stop_word(std::string_view word) {
  static const auto listed = words_in(stop_words);
  static const std::set<std::string_view> all(listed.begin(), listed.end());
  return all.contains(word);
}

}  // namespace paceline::data

#include "data/readers/words.hpp"

#include <algorithm>
#include <clocale>
#include <cwctype>
#include <set>

#include "data/readers/text.hpp"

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

// Whatever the user's own locale is. Without this one, every letter beyond ASCII counts as it stands.
locale_t unicode() {
  static const locale_t locale = ::newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  return locale;
}

// Of valid UTF-8.
wint_t take_letter(std::string_view& text) {
  const auto first = static_cast<unsigned char>(text.front());
  const std::size_t length = first < 0xC0 ? 1 : first < 0xE0 ? 2 : first < 0xF0 ? 3 : 4;
  wint_t letter = length == 1 ? first : first & (0x7FU >> length);
  for (const char more : text.substr(1, length - 1)) letter = letter << 6 | (more & 0x3F);
  text.remove_prefix(std::min(length, text.size()));
  return letter;
}

void append_letter(wint_t letter, std::string& to) {
  const int more = letter < 0x80 ? 0 : letter < 0x800 ? 1 : letter < 0x10000 ? 2 : 3;
  to += static_cast<char>(more == 0 ? letter : 0xFF80U >> more | letter >> 6 * more);
  for (int left = more - 1; left >= 0; --left) to += static_cast<char>(0x80 | (letter >> 6 * left & 0x3F));
}

bool is_letter(wint_t letter) {
  const bool is_an_accent = letter >= 0x300 && letter < 0x370;
  if (letter < 0x80) return (letter | 0x20) >= 'a' && (letter | 0x20) <= 'z';
  return is_an_accent || unicode() == nullptr || ::iswalpha_l(letter, unicode()) != 0;
}

wint_t in_lower_case(wint_t letter) {
  if (letter < 0x80) return letter | 0x20;
  return unicode() == nullptr ? letter : ::towlower_l(letter, unicode());
}

}  // namespace

std::vector<std::string> words_in(std::string_view line) {
  const auto text = as_utf8(line) + ' ';
  std::vector<std::string> words;
  std::string word;
  std::size_t length = 0;
  bool has_letter = false;
  for (std::string_view rest = text; !rest.empty();) {
    const wint_t letter = take_letter(rest);
    if (is_letter(letter) || (letter >= '0' && letter <= '9')) {
      append_letter(in_lower_case(letter), word);
      has_letter |= is_letter(letter);
      ++length;
    } else if ((letter == '\'' || letter == U'’') && !word.empty() && !word.ends_with('\'')) {
      word += '\'';
    } else {
      if (word.ends_with('\'')) word.pop_back();
      if (length >= 2 && has_letter) words.push_back(word);
      word.clear();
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

#include "train/job/nearest.hpp"

#include <algorithm>
#include <numeric>
#include <vector>

namespace paceline::train {
namespace {

// Insertions, deletions, changes, and swaps of neighbours.
std::size_t edits_between(std::string_view one, std::string_view other) {
  std::vector<std::size_t> before(other.size() + 1);
  std::vector<std::size_t> above(before.size());
  std::vector<std::size_t> row(before.size());
  std::iota(row.begin(), row.end(), std::size_t{0});
  for (std::size_t i = 1; i <= one.size(); ++i) {
    before.swap(above);
    above.swap(row);
    row[0] = i;
    for (std::size_t j = 1; j <= other.size(); ++j) {
      row[j] = std::min({above[j] + 1, row[j - 1] + 1, above[j - 1] + (one[i - 1] == other[j - 1] ? 0 : 1)});
      const bool swapped = i > 1 && j > 1 && one[i - 1] == other[j - 2] && one[i - 2] == other[j - 1];
      if (swapped) row[j] = std::min(row[j], before[j - 2] + 1);
    }
  }
  return row.back();
}

std::string_view last_part(std::string_view word) { return word.substr(word.rfind('.') + 1); }

}  // namespace

std::string_view nearest(std::string_view word, std::span<const std::string_view> candidates) {
  std::string_view best;
  std::pair<std::size_t, std::size_t> least_edits;
  for (const auto candidate : candidates) {
    const auto ours = last_part(word);
    const auto theirs = last_part(candidate);
    // As "batch_size" is to "batch".
    const bool extends =
        std::min(ours.size(), theirs.size()) >= 3 && (ours.starts_with(theirs) || theirs.starts_with(ours));
    const std::pair edits{std::min(edits_between(ours, theirs), extends ? 2 : ours.size() + theirs.size()),
                          edits_between(word, candidate)};
    if (!extends && edits.first > std::max<std::size_t>(1, ours.size() / 3)) continue;
    if (best.empty() || edits < least_edits) {
      best = candidate;
      least_edits = edits;
    }
  }
  return best;
}

}  // namespace paceline::train

#pragma once

#include <paceline/log.hpp>

#include "data/readers/stream.hpp"

namespace paceline::data {

/// Documents as bags of words.
struct Corpus {
  std::vector<std::string> words;
  std::vector<std::uint32_t> tokens;   ///< Places in `words`, rising within each document.
  std::vector<std::size_t> starts{0};  ///< Of each document in `tokens`, and then its end.

  [[nodiscard]] std::size_t documents() const { return starts.size() - 1; }
};

struct CorpusSettings {
  bool drops_stop_words = true;  ///< The commonest English ones, from plain text.
  std::vector<std::string> ignored;
  std::size_t min_count = 1;
  std::size_t max_tokens = std::size_t{1} << 30;
};

/// From a file or a folder of plain text, or of UCI's bags of words. Throws Error, naming the file and the line.
[[nodiscard]] Corpus read_corpus(const std::filesystem::path& path, const CorpusSettings& settings, const LogSink& log);

}  // namespace paceline::data

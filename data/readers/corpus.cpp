#include "data/readers/corpus.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "base/errors.hpp"
#include "data/readers/names.hpp"
#include "data/readers/number_lines.hpp"
#include "data/readers/words.hpp"

namespace paceline::data {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view bags_prefix = "docword";

class CorpusDraft {
 public:
  CorpusDraft(std::string origin, const CorpusSettings& settings) : origin_(std::move(origin)), settings_(settings) {}

  [[nodiscard]] std::size_t max_tokens() const { return settings_.max_tokens; }

  void add(const std::string& word, std::size_t times) {
    if (corpus_.tokens.size() + times > max_tokens())
      throw input_error("{} has more than {} words", origin_, max_tokens());
    corpus_.tokens.insert(corpus_.tokens.end(), times, names_.number(word));
  }
  void add_line(std::string_view line) {
    for (const auto& word : words_in(line)) {
      if (!settings_.drops_stop_words || !is_stop_word(word)) add(word, 1);
    }
  }
  void end_document() { corpus_.starts.push_back(corpus_.tokens.size()); }

  [[nodiscard]] Corpus finish() const {
    const auto [names, places] = names_.sorted();
    std::vector<std::size_t> counts(names.size());
    for (const auto token : corpus_.tokens) ++counts[places[token]];
    std::set<std::string> ignored;
    for (const auto& word : settings_.ignored) {
      ignored.insert(word);
      ignored.merge([words = words_in(word)] { return std::set(words.begin(), words.end()); }());
    }
    Corpus result;
    std::vector<std::optional<std::uint32_t>> kept(names.size());
    for (std::size_t place = 0; place < names.size(); ++place) {
      if (counts[place] < settings_.min_count || ignored.contains(names[place])) continue;
      kept[place] = static_cast<std::uint32_t>(result.words.size());
      result.words.push_back(names[place]);
    }
    for (std::size_t document = 0; document < corpus_.documents(); ++document) {
      for (auto at = corpus_.starts[document]; at < corpus_.starts[document + 1]; ++at) {
        if (const auto word = kept[places[corpus_.tokens[at]]]) result.tokens.push_back(*word);
      }
      std::ranges::sort(std::span(result.tokens).subspan(result.starts.back()));
      result.starts.push_back(result.tokens.size());
    }
    if (!result.tokens.empty()) return result;
    throw input_error("{} holds no words{}", origin_,
                      names.empty() ? "" : " that data.min_count and data.ignore leave");
  }

 private:
  std::string origin_;
  const CorpusSettings& settings_;
  Names names_;
  Corpus corpus_;
};

bool is_named_as_bags(const fs::path& file) { return lower(file.filename().string()).starts_with(bags_prefix); }

// Moves to the first of three lines with one number each, which may follow a title.
bool skip_title(NumberLines& lines) {
  for (int line = 0; line < 4 && lines.next(); ++line) {
    if (number_in(lines.words().front())) return true;
  }
  return false;
}

bool holds_bags(const fs::path& file) {
  NumberLines lines({file});
  if (!skip_title(lines)) return is_named_as_bags(file);
  for (const std::size_t count : {1, 1, 1, 3}) {
    if (lines.words().size() != count ||
        !std::ranges::all_of(lines.words(), [](auto word) { return number_in(word).has_value(); })) {
      return is_named_as_bags(file);
    }
    lines.next();
  }
  return true;
}

// docword.NAME.txt has its words in vocab.NAME.txt.
std::vector<std::string> vocabulary_of(const fs::path& bags, std::size_t count, const LogSink& log) {
  auto ending = is_named_as_bags(bags) ? lower(bags.filename().string()).substr(bags_prefix.size()) : ".txt";
  if (ending.ends_with(".gz")) ending.resize(ending.size() - 3);
  std::vector<std::string> words;
  std::error_code counts_as_absent;
  for (const auto& entry : fs::directory_iterator(fs::absolute(bags).parent_path(), counts_as_absent)) {
    const auto name = lower(entry.path().filename().string());
    if (name != "vocab" + ending && name != "vocab" + ending + ".gz") continue;
    Lines lines({entry.path()});
    for (std::string line; lines.next(line) && words.size() <= count;) {
      if (!trimmed(line).empty()) words.push_back(std::string(trimmed(line)));
    }
    if (words.size() == count) return words;
    throw input_error("{} does not have the {} words that {} counts", lines.name(), count, bags.string());
  }
  log(Severity::info,
      fmt::format("there is no vocab{} beside {}, so words go by their numbers", ending, bags.string()));
  return words;
}

void read_bags(const fs::path& file, const LogSink& log, CorpusDraft& to) {
  NumberLines lines({file});
  if (!skip_title(lines)) throw input_error("{} does not start with the count of its documents", file.string());
  std::array<std::uint64_t, 3> counts{};
  const std::array meanings{"the count of documents", "the count of words", "the count of entries"};
  for (std::size_t at = 0; at < counts.size(); ++at) {
    lines.require_words(1, meanings[at]);
    counts[at] = lines.whole(0, 1, to.max_tokens(), meanings[at]);
    lines.next();
  }
  const auto vocabulary = vocabulary_of(file, counts[1], log);
  std::vector<std::array<std::uint64_t, 3>> entries;
  std::uint64_t tokens = 0;
  for (; entries.size() < counts[2]; lines.next()) {
    lines.require_words(3, "a document, a word and a count");
    entries.push_back({lines.whole(0, 1, counts[0], "the document"), lines.whole(1, 1, counts[1], "the word"),
                       lines.whole(2, 0, to.max_tokens(), "the count")});
    tokens += entries.back()[2];
    if (tokens > to.max_tokens()) throw lines.fault(fmt::format("that makes more than {} words", to.max_tokens()));
  }
  if (!lines.words().empty()) throw lines.fault("there are more entries than the file's first lines say");
  std::ranges::sort(entries);
  std::uint64_t current = 1;
  for (const auto& [document, word, times] : entries) {
    for (; current < document; ++current) to.end_document();
    to.add(vocabulary.empty() ? std::to_string(word) : vocabulary[word - 1], times);
  }
  to.end_document();
}

bool is_a_divider(const std::string& line) { return trimmed(line) == "%"; }

// Lines of a lone % divide documents, as in fortunes. Otherwise a document is a line, or one of several files.
void read_text(const fs::path& file, bool is_one_of_several, CorpusDraft& to) {
  std::string line;
  bool has_dividers = false;
  for (Lines lines({file}); !has_dividers && lines.next(line);) has_dividers = is_a_divider(line);
  bool is_open = false;
  for (Lines lines({file}); lines.next(line);) {
    is_open |= !is_a_divider(line) && !trimmed(line).empty();
    to.add_line(line);
    if ((has_dividers ? is_a_divider(line) : !is_one_of_several) && std::exchange(is_open, false)) to.end_document();
  }
  if (is_open) to.end_document();
}

bool is_text(const fs::path& file) {
  std::array<char, 4096> start{};
  const std::string_view bytes(start.data(), Stream({file}).read(std::as_writable_bytes(std::span(start))));
  return bytes.find('\0') == std::string_view::npos || as_utf8(bytes).starts_with("\uFEFF");
}

// A file and a link to it count once.
std::vector<fs::path> texts_in(const fs::path& folder, const LogSink& log) {
  std::set<fs::path> all;
  try {
    for (auto entry = fs::recursive_directory_iterator(folder); entry != fs::recursive_directory_iterator(); ++entry) {
      const bool is_hidden = entry->path().filename().string().starts_with('.');
      if (is_hidden) entry.disable_recursion_pending();
      if (!is_hidden && entry->is_regular_file()) all.insert(entry->path());
    }
  } catch (const fs::filesystem_error& error) {
    throw input_error("cannot read the folder {}: {}", folder.string(), error.code().message());
  }
  std::vector<fs::path> texts;
  std::set<fs::path> seen;
  std::ranges::copy_if(all, std::back_inserter(texts), [&](const fs::path& file) {
    return seen.insert(fs::weakly_canonical(file)).second && is_text(file);
  });
  if (texts.size() < seen.size()) {
    log(Severity::info,
        fmt::format("{} files in {} hold no text, and are left out", seen.size() - texts.size(), folder.string()));
  }
  return texts;
}

}  // namespace

Corpus read_corpus(const fs::path& path, const CorpusSettings& settings, const LogSink& log) {
  std::error_code shows_below;
  auto files = fs::is_directory(path, shows_below) ? texts_in(path, log) : std::vector{path};
  if (const auto bags = std::ranges::count_if(files, is_named_as_bags); bags > 0) {
    if (bags > 1) throw input_error("{} has several docword files; name one", path.string());
    std::erase_if(files, std::not_fn(is_named_as_bags));
  }
  CorpusDraft draft(path.string(), settings);
  for (const fs::path& file : files) {
    files.size() == 1 && holds_bags(file) ? read_bags(file, log, draft) : read_text(file, files.size() > 1, draft);
  }
  return draft.finish();
}

}  // namespace paceline::data

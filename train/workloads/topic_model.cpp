// Latent Dirichlet allocation by collapsed Gibbs sampling. Documents are shared out. The shared table has each word's
// count in each topic, and then a row of the topics' totals. The other has the topic of each token.

#include <algorithm>
#include <cmath>
#include <numeric>

#include <fmt/format.h>

#include "base/errors.hpp"
#include "data/readers/corpus.hpp"
#include "train/problem.hpp"
#include "train/workloads/row_workload.hpp"

namespace paceline::train {
namespace {

constexpr std::size_t tokens_per_row = 256;
constexpr std::size_t shown_words = 10;

data::Corpus corpus_of(const Job& job, const LogSink& log) {
  const data::CorpusSettings settings{job.data.stop_words, job.data.ignore,
                                      static_cast<std::size_t>(job.data.min_count)};
  return blaming("data.path", [&] { return data::read_corpus(job.data.path, settings, log); });
}

class TopicModel final : public RowWorkload<std::int32_t> {
 public:
  TopicModel(const Job& job, const LogSink& log)
      : RowWorkload(job),
        topics_(static_cast<std::size_t>(job.model.topics)),
        corpus_(corpus_of(job, log)),
        totals_key_(corpus_.words.size()) {
    set_tables({totals_key_ + 1, topics_}, {corpus_.tokens.size() / tokens_per_row + 1, tokens_per_row},
               "model.topics");
  }

  [[nodiscard]] std::size_t items() const override { return corpus_.documents(); }

  [[nodiscard]] std::string description() const override {
    return fmt::format("{} topics for {} documents with {} words, {} of them different (checksum {})", topics_, items(),
                       corpus_.tokens.size(), corpus_.words.size(),
                       checksum_of(std::as_bytes(std::span(corpus_.tokens))));
  }

  // -log p(words, topics) for each token, with both Dirichlet priors integrated out.
  [[nodiscard]] Score score(const SparseState& shared, const SparseState& own) const override {
    const auto gain = [](double prior, double count) {
      return count == 0 ? 0 : std::lgamma(prior + count) - std::lgamma(prior);
    };
    const double alpha = job().model.alpha;
    const double beta = job().model.beta;
    double sum = 0;
    for (std::size_t at = 0; at < shared.integers.size(); ++at) {
      const bool is_a_total = at / topics_ == totals_key_;
      sum += is_a_total ? -gain(beta * static_cast<double>(totals_key_), shared.integers[at])
                        : gain(beta, shared.integers[at]);
    }
    std::vector<std::int32_t> counts;
    for (std::size_t document = 0; document < items(); ++document) {
      const auto topics = tokens_of(document, std::span(own.integers), 0);
      count_topics(topics, counts);
      for (const auto count : counts) sum += gain(alpha, count);
      sum -= gain(alpha * static_cast<double>(topics_), static_cast<double>(topics.size()));
    }
    return {std::max(0.0, -sum / static_cast<double>(corpus_.tokens.size()))};
  }

  [[nodiscard]] std::vector<std::string> save(const SparseState& shared, const SparseState& own,
                                              const RunFolder& folder) const override {
    const auto words = corpus_.words.size();
    std::vector<float> topic_word(topics_ * words);
    for (std::size_t at = 0; at < topic_word.size(); ++at) {
      topic_word[at] = static_cast<float>(shared.integers[at % words * topics_ + at / words]);
    }
    std::vector<float> document_topic;
    std::vector<std::int32_t> counts;
    for (std::size_t document = 0; document < items(); ++document) {
      count_topics(tokens_of(document, std::span(own.integers), 0), counts);
      for (const auto count : counts) document_topic.push_back(static_cast<float>(count));
    }
    std::vector<std::string> lines;
    lines.reserve(topics_);
    for (std::size_t topic = 0; topic < topics_; ++topic) {
      lines.push_back(describe(topic, std::span(topic_word).subspan(topic * words, words)));
    }
    const std::vector<models::SavedTensor> tensors{{"topic_word", {topics_, words}, topic_word},
                                                   {"document_topic", {items(), topics_}, document_topic}};
    write_lines(folder.path() / "words.txt", corpus_.words);
    write_lines(folder.path() / "topics.txt", lines);
    folder.write_model(tensors, {{"model", job().model.name}});
    return lines;
  }

 private:
  // `all` has a value for each token from `first` on.
  template <class Value>
  [[nodiscard]] std::span<Value> tokens_of(std::size_t document, std::span<Value> all, std::size_t first) const {
    return all.subspan(corpus_.starts[document] - first, corpus_.starts[document + 1] - corpus_.starts[document]);
  }
  [[nodiscard]] std::span<const std::uint32_t> words_of(std::size_t document) const {
    return tokens_of(document, std::span(corpus_.tokens), 0);
  }

  void count_topics(std::span<const std::int32_t> topics, std::vector<std::int32_t>& counts) const {
    counts.assign(topics_, 0);
    for (const auto topic : topics) ++counts[topic];
  }

  [[nodiscard]] std::string describe(std::size_t topic, std::span<const float> counts) const {
    std::vector<std::size_t> order(counts.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](std::size_t word) { return counts[word]; });
    const double portion =
        std::accumulate(counts.begin(), counts.end(), 0.0) / static_cast<double>(corpus_.tokens.size());
    auto line = fmt::format("topic {} ({:.1f}%):", topic, 100 * portion);
    for (const auto word : std::span(order).first(std::min(shown_words, order.size()))) {
      if (counts[word] > 0) line += " " + corpus_.words[word];
    }
    return line;
  }

  void start(std::span<std::int32_t> /*shared*/, std::span<std::int32_t> own, Random& random) const override {
    for (auto& topic : own.first(corpus_.tokens.size())) topic = static_cast<std::int32_t>(random() % topics_);
  }

  void derive_shared(std::span<std::int32_t> shared, std::span<const std::int32_t> own) const override {
    std::ranges::fill(shared, 0);
    for (std::size_t token = 0; token < corpus_.tokens.size(); ++token) {
      const auto topic = static_cast<std::size_t>(own[token]);
      if (topic >= topics_) throw input_error("the checkpoint has a topic that this job has not");
      ++shared[corpus_.tokens[token] * topics_ + topic];
      ++shared[totals_key_ * topics_ + topic];
    }
  }

  void choose_part(Share share, std::vector<std::uint32_t>& part, std::vector<RowKey>& keys) override {
    const auto first = items() * share.place / share.parts;
    const auto end = items() * (share.place + 1) / share.parts;
    for (auto document = first; document < end; ++document) part.push_back(static_cast<std::uint32_t>(document));
    for (RowKey row = corpus_.starts[first] / tokens_per_row; row <= corpus_.starts[end] / tokens_per_row; ++row) {
      keys.push_back(row);
    }
    first_token_ = keys.front() * tokens_per_row;
  }

  void list_rows(std::span<const std::uint32_t> batch) override {
    want(totals_key_);
    for (const auto document : batch) {
      for (const auto word : words_of(document)) want(word);
    }
  }

  // No count is ever negative, since a row holds all of this worker's moves and whole clocks of the others'.
  void learn(std::span<const std::uint32_t> batch, double /*rate_factor*/, Random& random) override {
    const double alpha = job().model.alpha;
    const double beta = job().model.beta;
    const double all_betas = beta * static_cast<double>(totals_key_);
    const auto totals = shared_row(totals_key_);
    std::vector<double> inverse_totals(topics_);
    std::ranges::transform(totals, inverse_totals.begin(), [&](std::int32_t total) { return 1 / (total + all_betas); });
    std::vector<double> running_sums(topics_);
    std::vector<std::int32_t> in_document;
    for (const auto document : batch) {
      const auto topics = tokens_of(document, own_rows(), first_token_);
      count_topics(topics, in_document);
      for (std::size_t token = 0; token < topics.size(); ++token) {
        const auto of_word = shared_row(words_of(document)[token]);
        const auto count = [&](std::size_t topic, std::int32_t change) {
          of_word[topic] += change;
          in_document[topic] += change;
          totals[topic] += change;
          inverse_totals[topic] = 1 / (totals[topic] + all_betas);
        };
        count(topics[token], -1);
        double sum = 0;
        for (std::size_t topic = 0; topic < topics_; ++topic) {
          sum += (in_document[topic] + alpha) * (of_word[topic] + beta) * inverse_totals[topic];
          running_sums[topic] = sum;
        }
        const auto drawn = std::upper_bound(running_sums.begin(), running_sums.end() - 1, uniform_draw(random) * sum);
        topics[token] = static_cast<std::int32_t>(drawn - running_sums.begin());
        count(topics[token], 1);
      }
    }
  }

  std::size_t topics_;
  data::Corpus corpus_;
  RowKey totals_key_;
  std::size_t first_token_ = 0;  // Of this worker's own rows.
};

}  // namespace

std::unique_ptr<Workload> make_topic_model(const Job& job, const LogSink& log) {
  return std::make_unique<TopicModel>(job, log);
}

}  // namespace paceline::train

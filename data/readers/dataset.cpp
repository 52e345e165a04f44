#include "data/readers/dataset.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/errors.hpp"
#include "data/readers/cache.hpp"
#include "data/readers/text.hpp"
#include "data/sharding.hpp"

namespace paceline::data {
namespace {

// Labels below this are their own numbers even with wide gaps, since those in bytes usually are.
constexpr double small_labels = 256;

Contents read(const Source& source, const Wishes& wishes, const LogSink& log) {
  Contents contents = convert_once(source, wishes, log);
  for (const auto& [severity, text] : contents.notes) log(severity, text);
  return contents;
}

Sources find(const std::filesystem::path& path, const LogSink& log) {
  Sources sources = find_sources(path);
  if (const auto& unused = sources.unused; !unused.empty()) {
    log(Severity::info, unused.size() == 1
                            ? fmt::format("{} is not used", unused.front())
                            : fmt::format("{} and {} more are not used", unused.front(), unused.size() - 1));
  }
  return sources;
}

Samples samples_of(Contents& contents) {
  return {contents.values, every_sample(contents.count), std::move(contents.labels)};
}

// Whole numbers from 0 stand for themselves. Other numbers go by their size, and texts by their bytes.
std::vector<std::string> in_order(const std::set<std::string>& labels) {
  std::vector<std::string> names(labels.begin(), labels.end());
  const auto value = [](const std::string& name) { return number_in(name).value_or(NAN); };
  if (std::ranges::any_of(names, [&](const auto& name) { return std::isnan(value(name)); })) return names;
  std::ranges::stable_sort(names, {}, value);
  const auto is_place = [&](const std::string& name) {
    return value(name) >= 0 && value(name) < std::max(small_labels, 2.0 * static_cast<double>(names.size())) &&
           name == std::to_string(std::lround(value(name)));
  };
  if (!std::ranges::all_of(names, is_place)) return names;
  names.resize(static_cast<std::size_t>(value(names.back())) + 1);
  for (std::size_t place = 0; place < names.size(); ++place) names[place] = std::to_string(place);
  return names;
}

void review_labels(const Contents& train, const std::set<std::string>& all, const std::string& origin,
                   const LogSink& log) {
  if (all.size() < 2) {
    throw input_error("every sample of {} has the label {}, so there is nothing to learn; see data.label", origin,
                      cited(*all.begin()));
  }
  std::map<std::string, std::string> by_letters;
  for (const auto& name : all) {
    const auto [twin, is_new] = by_letters.try_emplace(lower(name), name);
    if (is_new) continue;
    log(Severity::warning,
        fmt::format("{}: labels such as {} and {} differ only in letter case, and are different classes", origin,
                    cited(twin->second), cited(name)));
    break;
  }
  std::vector<std::size_t> sizes(train.names.size());
  for (const auto label : train.labels) ++sizes[label];
  if (const auto lone = std::ranges::find(sizes, 1U); lone != sizes.end()) {
    log(Severity::warning,
        fmt::format("{}: {} of {} labels, such as {}, have one sample each; see whether they are classes", origin,
                    std::ranges::count(sizes, 1U), sizes.size(), cited(train.names[lone - sizes.begin()])));
  }
  if (all.size() > train.names.size()) {
    log(Severity::warning,
        fmt::format("{} of the test set's labels do not occur in {}", all.size() - train.names.size(), origin));
  }
}

// Takes samples at even steps through a deck that is sorted by class.
Samples hold_out(Samples& from, double share, const std::string& origin) {
  const auto count = static_cast<std::size_t>(std::llround(share * static_cast<double>(from.size())));
  if (count == 0 || count == from.size()) {
    throw input_error("{}: holding out a share of {} of {} samples leaves one side with none", origin, share,
                      from.size());
  }
  const Part deck = deal({from.labels}, 1, 0).front();
  std::vector<bool> is_held(from.size());
  for (const auto card : evenly_spaced(deck.size(), count)) is_held[deck[card]] = true;
  Part held;
  Part kept;
  for (std::uint32_t sample = 0; sample < from.size(); ++sample) (is_held[sample] ? held : kept).push_back(sample);
  Samples result = from.subset(held);
  from = from.subset(kept);
  return result;
}

void review_scale(const Samples& samples, const Schema& schema, const std::string& origin, const LogSink& log) {
  if (!samples.values.are_floats || schema.normalisation.scale == 1) return;
  log(Severity::warning,
      fmt::format("the training images are bytes, but {} has other values; see that they go from 0 to 255", origin));
}

}  // namespace

void relabel(Samples& samples, std::span<const std::string> classes, const Schema& schema, const std::string& origin) {
  std::map<std::string_view, std::uint32_t> places;
  for (const auto& name : schema.classes) places.emplace(name, places.size());
  std::vector<std::optional<std::uint32_t>> changed;
  for (const auto& name : classes) {
    changed.push_back(places.contains(name) ? std::optional(places[name]) : std::nullopt);
  }
  for (std::size_t sample = 0; sample < samples.labels.size(); ++sample) {
    auto& label = samples.labels[sample];
    const auto place = changed[label];
    if (!place) {
      throw input_error("{}: sample {} (from 0) has the label {}, but the model's classes are such as {}", origin,
                        samples.rows[sample], cited(classes[label]), cited(schema.classes.front()));
    }
    label = *place;
  }
}

Dataset load_dataset(const Settings& settings, const LogSink& log) {
  const auto origin = settings.path.string();
  Sources sources = find(settings.path, log);
  if (!settings.test.empty()) {
    const Sources other = find(settings.test, log);
    sources.test = other.test.value_or(other.train);
  }
  Contents train = read(sources.train, settings.wishes, log);
  Contents test = sources.test ? read(*sources.test, {train.layout, settings.wishes.ignored, true}, log) : Contents();
  std::set<std::string> labels(train.names.begin(), train.names.end());
  labels.insert(test.names.begin(), test.names.end());
  review_labels(train, labels, origin, log);

  Dataset dataset{samples_of(train), {}, samples_of(test), {train.layout, {}, in_order(labels)}, train.count};
  relabel(dataset.train, train.names, dataset.schema, origin);
  relabel(dataset.test, test.names, dataset.schema, origin);
  if (!sources.test) {
    dataset.test = hold_out(dataset.train, settings.test_share, origin);
    log(Severity::info, fmt::format("there is no test set, so {} of the {} samples are held out as one",
                                    dataset.test.size(), train.count));
  }
  if (settings.validation_share > 0) dataset.validation = hold_out(dataset.train, settings.validation_share, origin);
  dataset.schema.normalisation = measure(dataset.train);
  review_scale(dataset.test, dataset.schema, "the test set", log);
  return dataset;
}

Examples load_examples(const std::filesystem::path& path, const Schema& schema, bool with_labels, const LogSink& log) {
  const Sources sources = find(path, log);
  const Source& source = sources.test ? *sources.test : sources.train;
  if (sources.test) log(Severity::info, fmt::format("{} has two sets, and its test set is used", path.string()));
  Contents contents = read(source, {schema.layout, {}, true, with_labels}, log);
  Examples examples{samples_of(contents)};
  relabel(examples.samples, contents.names, schema, path.string());
  review_scale(examples.samples, schema, path.string(), log);
  if (source.format != Format::images) return examples;
  for (const Entry& file : source.files) examples.files.push_back(file.path.lexically_relative(source.folder).string());
  return examples;
}

}  // namespace paceline::data

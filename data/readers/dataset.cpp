#include "data/readers/dataset.hpp"

#include <xxhash.h>

#include <algorithm>
#include <cmath>
#include <set>

#include <boost/unordered/unordered_flat_set.hpp>

#include "base/errors.hpp"
#include "data/readers/arrow_module.hpp"
#include "data/readers/cache.hpp"
#include "data/readers/classes.hpp"
#include "data/readers/text.hpp"
#include "data/sharding.hpp"

namespace paceline::data {
namespace {

// Of a value that is 0 or 1. With its own, a rare category would swamp the other inputs.
constexpr double least_indicator_deviation = 0.25;

Contents read(const Source& source, const Wishes& wishes, const LogSink& log) {
  Contents contents = convert_once(source, wishes, log);
  for (const auto& [severity, text] : contents.notes) log(severity, text);
  return contents;
}

Sources find(const std::filesystem::path& path, const LogSink& log) {
  if (is_service(path.string()))
    throw input_error("{} is a batch service, which only data.path can name", path.string());
  Sources sources = find_sources(path);
  if (const auto& unused = sources.unused; !unused.empty()) {
    log(Severity::info, unused.size() == 1
                            ? fmt::format("{} is not used", unused.front())
                            : fmt::format("{} and {} more are not used", unused.front(), unused.size() - 1));
  }
  return sources;
}

Sources find(const Settings& settings, const LogSink& log) {
  Sources sources = find(settings.path, log);
  if (!settings.test.empty()) {
    const Sources other = find(settings.test, log);
    sources.test = other.test.value_or(other.train);
  }
  return sources;
}

Contents read_test_set(const Sources& sources, const Layout& layout, const Settings& settings, const LogSink& log) {
  if (!sources.test) return {};
  try {
    return read(*sources.test,
                {.layout = layout, .ignored = settings.wishes.ignored, .follows = Wishes::Follows::model}, log);
  } catch (const Error& error) {
    if (!settings.test.empty() || sources.test->format != Format::csv) throw;
    throw Error(fmt::format("{} (to do without this test set, give data.path the training file)", error.what()),
                error.kind());
  }
}

// With the labels that they have in `schema`.
Samples samples_of(Contents& contents, const Schema& schema, const std::string& origin) {
  const auto places = find_classes(contents.names, schema.classes, schema.layout);
  for (std::size_t sample = 0; sample < contents.labels.size(); ++sample) {
    auto& label = contents.labels[sample];
    const auto place = places[label];
    if (!place) {
      throw input_error("{}: sample {} (from 0) has the label {}, but the model's classes are such as {}", origin,
                        sample, cited(contents.names[label]), cited(schema.classes.front()));
    }
    label = *place;
  }
  return {contents.values, every_sample(contents.count), std::move(contents.labels)};
}

void review_labels(const Dataset& dataset, const std::string& origin, const LogSink& log) {
  const auto& classes = dataset.schema.classes;
  std::vector<std::size_t> sizes(classes.size());
  for (const auto label : dataset.train.labels) ++sizes[label];
  std::set<std::uint32_t> only_tested;
  std::size_t untrained = 0;
  for (const auto label : dataset.test.labels) {
    if (sizes[label] == 0) only_tested.insert(label);
    untrained += sizes[label] == 0 ? 1 : 0;
  }
  const auto& example = classes[dataset.train.labels.front()];
  const auto trained = sizes.size() - static_cast<std::size_t>(std::ranges::count(sizes, 0U));
  if (trained + only_tested.size() < 2) {
    throw input_error("every sample of {} has the label {}, so there is nothing to learn; see data.label", origin,
                      cited(example));
  }
  if (untrained > 0 && untrained == dataset.test.size()) {
    throw input_error("the test set has labels such as {}, and {} has only others, such as {}",
                      cited(classes[*only_tested.begin()]), origin, cited(example));
  }
  if (const auto lone = std::ranges::find(sizes, 1U); lone != sizes.end()) {
    log(Severity::warning,
        fmt::format("{}: {} of {} labels, such as {}, have one sample each; see whether they are classes", origin,
                    std::ranges::count(sizes, 1U), trained,
                    cited(classes[static_cast<std::size_t>(lone - sizes.begin())])));
  }
  if (!only_tested.empty()) {
    log(Severity::warning, fmt::format("{} of the test set's labels do not occur in {}", only_tested.size(), origin));
  }
}

Samples take_out(Samples& from, const std::function<bool(std::uint32_t sample)>& is_held) {
  Part held;
  Part kept;
  for (std::uint32_t sample = 0; sample < from.size(); ++sample) (is_held(sample) ? held : kept).push_back(sample);
  Samples result = from.subset(held);
  from = from.subset(kept);
  return result;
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
  return take_out(from, [&](std::uint32_t sample) { return is_held[sample]; });
}

// `ids` are those of the training source.
void hold_out_shares(Dataset& dataset, const Settings& settings, std::span<const SampleId> ids, const LogSink& log) {
  const auto hold = [&](double share, std::vector<SampleId>& recorded) {
    Samples held = hold_out(dataset.train, share, settings.path.string());
    for (const auto row : held.rows) recorded.push_back(ids[row]);
    std::ranges::sort(recorded);
    return held;
  };
  if (dataset.test.size() == 0) {
    dataset.test = hold(dataset.test_share = settings.test_share, dataset.held_for_test);
    log(Severity::info, fmt::format("there is no test set, so {} of the {} samples are held out as one",
                                    dataset.test.size(), ids.size()));
  }
  dataset.validation_share = settings.validation_share;
  if (settings.validation_share > 0) dataset.validation = hold(settings.validation_share, dataset.held_for_validation);
}

Samples hold_out_again(Samples& from, std::span<const SampleId> recorded, std::span<const SampleId> ids,
                       const std::string& origin) {
  Samples held = take_out(
      from, [&](std::uint32_t sample) { return std::ranges::binary_search(recorded, ids[from.rows[sample]]); });
  if (held.size() == recorded.size()) return held;
  throw input_error("{} of the run's {} held-out samples in {} have changed or are gone; samples may only be added",
                    recorded.size() - held.size(), recorded.size(), origin);
}

// Training samples that equal a held-out one. `hashes` are those of the training source.
std::uint64_t count_copies(const Dataset& dataset, std::span<const std::uint64_t> hashes) {
  boost::unordered_flat_set<std::uint64_t> held;
  for (const auto row : dataset.validation.rows) held.insert(hashes[row]);
  for (const auto row : dataset.held_for_test.empty() ? std::span<const std::uint32_t>() : dataset.test.rows)
    held.insert(hashes[row]);
  return static_cast<std::uint64_t>(
      std::ranges::count_if(dataset.train.rows, [&](auto row) { return held.contains(hashes[row]); }));
}

Normalisation normalisation_of(const Samples& train, const Layout& layout) {
  Normalisation result = measure(train);
  if (train.values.shape.is_image()) return result;
  auto deviation = result.deviation.begin();
  for (const Column& column : layout.columns) {
    const auto end = deviation + static_cast<std::ptrdiff_t>(column.values());
    if (column.categories.empty()) ++deviation;
    for (; deviation != end; ++deviation) *deviation = std::max(*deviation, least_indicator_deviation);
  }
  // As the saved model will round it, which has the sum.
  for (std::size_t at = 0; at < layout.offsets.size(); ++at)
    result.mean[at] = (result.mean[at] + layout.offsets[at]) - layout.offsets[at];
  return result;
}

// Only those that would change what is read.
void require_same_settings(const Settings& settings, const Record& record, bool has_test_set) {
  const Layout& layout = record.schema.layout;
  const Wishes& wishes = settings.wishes;
  const auto means = [](const std::string& word, const std::string& name, std::size_t place) {
    return folded(word) == folded(name) || word == std::to_string(place + 1);
  };
  const auto is_input = [&](const std::string& word) {
    return std::ranges::count(layout.left_out, word) == 0 &&
           std::ranges::any_of(layout.columns,
                               [&](const Column& column) { return means(word, column.name, column.place); });
  };
  if (const auto& shape = wishes.layout.shape; shape && shape != layout.shape) {
    throw input_error("data.shape is {}, but the run's samples are {}", shape->text(),
                      layout.shape.value_or(Shape()).text());
  }
  if (const auto& label = wishes.layout.label; !label.empty() && !layout.label.empty() &&
                                               (layout.width > 0 || !number_in(label)) &&
                                               !means(label, layout.label, layout.label_place)) {
    throw input_error("data.label is {}, but the run's is {}", cited(label), cited(layout.label));
  }
  for (const auto& word : layout.width > 0 ? wishes.ignored : std::span<const std::string>()) {
    if (is_input(word)) throw input_error("data.ignore has {}, which is an input of the run", cited(word));
  }
  for (const auto& word : layout.width > 0 ? wishes.kept : std::span<const std::string>()) {
    if (!is_input(word)) throw input_error("data.keep has {}, which is no input of the run", cited(word));
  }
  if (record.train_source.count == 0) return;
  if (has_test_set != (record.test_source.count > 0)) {
    throw input_error("the run {} a test set of its own, but this job {}; see data.test",
                      has_test_set ? "held out" : "had", has_test_set ? "brings one" : "has none");
  }
  if (!has_test_set && settings.test_share != record.test_share) {
    throw input_error("data.test_share is {}, but the run's is {}", settings.test_share, record.test_share);
  }
  // A mode that does not need them has the default 0, and then they stay held out.
  if (settings.validation_share > 0 && settings.validation_share != record.validation_share) {
    throw input_error("data.validation is {}, but the run's is {}", settings.validation_share, record.validation_share);
  }
}

void review_scale(const Samples& samples, const Schema& schema, const std::string& origin, const LogSink& log) {
  if (!samples.values.are_floats || schema.normalisation.scale == 1) return;
  log(Severity::warning,
      fmt::format("the training images are bytes, but {} has other values; see that they go from 0 to 255", origin));
}

std::string id_of(const Record& record, std::span<const SampleId> train, std::span<const SampleId> test) {
  const auto text = text_of(record);
  auto hash = XXH3_64bits(text.data(), text.size());
  for (const auto ids : {train, test}) hash = XXH3_64bits_withSeed(ids.data(), ids.size_bytes(), hash);
  return fmt::format("{:016x}", hash);
}

}  // namespace

Dataset load_dataset(const Settings& settings, const LogSink& log) {
  const auto origin = settings.path.string();
  if (is_service(origin)) return arrow_module(origin).connect(settings, nullptr, log);
  const Sources sources = find(settings, log);
  Contents train = read(sources.train, settings.wishes, log);
  Contents test = read_test_set(sources, train.layout, settings, log);
  std::map<std::string, std::size_t> labels;
  for (const Contents* each : {&train, &test}) {
    std::vector<std::size_t> counts(each->names.size());
    for (const auto label : each->labels) ++counts[label];
    for (std::size_t label = 0; label < counts.size(); ++label) labels[each->names[label]] += counts[label];
  }

  Dataset dataset;
  dataset.schema = {train.layout, {}, classes_of(labels, train.layout, origin, log)};
  dataset.train = samples_of(train, dataset.schema, origin);
  dataset.test = samples_of(test, dataset.schema, origin);
  dataset.source_rows = train.count;
  review_labels(dataset, origin, log);
  const auto ids = ids_of(train.hashes, dataset.train.labels);
  dataset.train_source = Fingerprint(ids);
  const auto test_ids = ids_of(test.hashes, dataset.test.labels);
  dataset.test_source = Fingerprint(test_ids);
  hold_out_shares(dataset, settings, ids, log);
  dataset.copies_of_held = count_copies(dataset, train.hashes);
  dataset.schema.normalisation = normalisation_of(dataset.train, train.layout);
  review_scale(dataset.test, dataset.schema, "the test set", log);
  dataset.id = id_of(dataset, ids, test_ids);
  return dataset;
}

Dataset load_dataset(const Settings& settings, const Record& record, const LogSink& log) {
  const auto origin = settings.path.string();
  if (is_service(origin)) return arrow_module(origin).connect(settings, &record, log);
  const Sources sources = find(settings, log);
  require_same_settings(settings, record, sources.test.has_value());
  const Layout& layout = record.schema.layout;
  // Data that has not changed was converted as the run began.
  auto train = converted(sources.train, settings.wishes);
  if (!train || train->layout != layout) {
    train = read(sources.train, {.layout = layout, .ignored = settings.wishes.ignored, .follows = Wishes::Follows::run},
                 log);
  }
  Contents test = read_test_set(sources, layout, settings, log);

  Dataset dataset{record,
                  samples_of(*train, record.schema, origin),
                  {},
                  samples_of(test, record.schema, "the test set"),
                  train->count};
  const auto ids = ids_of(train->hashes, dataset.train.labels);
  const auto test_ids = ids_of(test.hashes, dataset.test.labels);
  dataset.train_source = Fingerprint(ids);
  dataset.test_source = Fingerprint(test_ids);
  if (record.train_source.count == 0) {
    hold_out_shares(dataset, settings, ids, log);
    dataset.copies_of_held = count_copies(dataset, train->hashes);
    return dataset;
  }
  record.train_source.require_within(ids, origin);
  if (sources.test) record.test_source.require_within(test_ids, "the test set");
  if (!sources.test) dataset.test = hold_out_again(dataset.train, record.held_for_test, ids, origin);
  dataset.validation = hold_out_again(dataset.train, record.held_for_validation, ids, origin);
  if (const auto added = ids.size() - record.train_source.count; added > 0) {
    log(Severity::info, fmt::format("{} has {} more samples than the run had, which are for training", origin, added));
  }
  dataset.copies_of_held = count_copies(dataset, train->hashes);
  if (dataset.copies_of_held > record.copies_of_held) {
    log(Severity::warning, fmt::format("{} of those equal a held-out sample; if they were added twice by mistake, the "
                                       "test scores will be too good",
                                       dataset.copies_of_held - record.copies_of_held));
  }
  if (const auto added = test_ids.size() - record.test_source.count; added > 0) {
    log(Severity::warning, fmt::format("the test set has {} more samples than the run had", added));
  }
  dataset.id = id_of(dataset, ids, test_ids);
  return dataset;
}

Examples load_examples(const std::filesystem::path& path, const Schema& schema, bool with_labels, const LogSink& log) {
  const Sources sources = find(path, log);
  const Source& source = sources.test ? *sources.test : sources.train;
  if (sources.test) log(Severity::info, fmt::format("{} has two sets, and its test set is used", path.string()));
  Contents contents =
      read(source, {.layout = schema.layout, .follows = Wishes::Follows::model, .needs_labels = with_labels}, log);
  Examples examples{samples_of(contents, schema, path.string())};
  review_scale(examples.samples, schema, path.string(), log);
  if (source.format != Format::images) return examples;
  for (const Entry& file : source.files) examples.files.push_back(file.path.lexically_relative(source.folder).string());
  return examples;
}

}  // namespace paceline::data

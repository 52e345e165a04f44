#include "train/problem.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "data/strata.hpp"
#include "train/run_folder.hpp"

namespace paceline::train {
namespace {

// 8 GiB in floats, of which a worker and a shard each hold several copies.
constexpr std::size_t max_weights = std::size_t{1} << 31;

std::optional<data::Shape> shape_of(const Job& job) {
  std::vector<std::size_t> extents(job.data.shape.begin(), job.data.shape.end());
  if (extents.empty()) return std::nullopt;
  if (extents.size() == 1) return data::Shape{.channels = extents[0]};
  extents.resize(3, 1);
  return data::Shape{extents[0], extents[1], extents[2]};
}

models::Architecture architecture_of(const Job& job, const data::Dataset& dataset) {
  const auto [height, width, channels] = dataset.train.values.shape;
  return blaming("model.name", [&, input = models::Shape{channels, height, width}] {
    return models::reference_network(job.model.name, input, dataset.schema.classes.size(),
                                     {job.model.hidden.begin(), job.model.hidden.end()});
  });
}

bool is_in_a_file(const Job& job) { return std::ranges::count(data::sharding_names(), job.data.sharding) == 0; }

}  // namespace

data::Settings data_settings(const Job& job) {
  if (is_workload(job.model.name))
    throw input_error("this command is for networks, and model.name is {}", job.model.name);
  return {job.data.path,
          job.data.test,
          {{.shape = shape_of(job), .label = job.data.label}, job.data.ignore, job.data.keep},
          job.data.test_share,
          job.data.validation.value_or(0),
          // A worker that waited for all of wait_seconds would be evicted before it could say why.
          {milliseconds_in(job.cluster.join_seconds), milliseconds_in(job.cluster.wait_seconds / 2)}};
}

data::Dataset dataset_of(const data::Settings& settings, const std::optional<data::Record>& record,
                         const LogSink& log) {
  return blaming("data.path", [&] {
    return record ? data::load_dataset(settings, *record, log) : data::load_dataset(settings, log);
  });
}

Problem::Problem(const Job& job, data::Dataset loaded)
    : dataset(std::move(loaded)),
      architecture(architecture_of(job, dataset)),
      parameters(models::parameters_of(architecture)) {
  const data::Shape shape = dataset.train.values.shape;
  if (static_cast<std::size_t>(job.data.crop) >= std::min(shape.height, shape.width)) {
    throw input_error("data.crop is {}, which would move samples of {} out of sight", job.data.crop, shape.text());
  }
  std::size_t weights = 0;
  for (const auto& parameter : parameters) weights += parameter.count();
  if (weights > max_weights) {
    throw input_error("the model would have {} weights, but the limit is {}; lower model.hidden or data.shape", weights,
                      max_weights);
  }
}

data::Split make_split(const Job& job, const data::Dataset& dataset) {
  const auto seed = static_cast<std::uint64_t>(job.train.seed);
  const auto workers = static_cast<std::size_t>(job.cluster.workers);
  blaming("cluster.workers", [&] { data::require_enough(dataset.train.size(), workers, job.data.path); });
  data::Split split{.sharding = job.data.sharding, .seed = seed};
  if (is_in_a_file(job)) {
    split = blaming("data.sharding",
                    [&] { return data::read_split(job.data.sharding, dataset.train, dataset.source_rows, seed); });
  } else {
    split.strata = data::find_strata(job.data.sharding, dataset.train, dataset.schema.normalisation,
                                     static_cast<std::size_t>(job.data.clusters), seed);
  }
  split.parts = split.parts_for(workers);
  return split;
}

bool keeps_split(const Job& job) { return is_in_a_file(job) || data::reads_values(job.data.sharding); }

void save_split(const std::filesystem::path& path, const data::Split& split, const data::Dataset& dataset) {
  replace_file(path, [&](std::ostream& file) { data::write_split(file, split, dataset.train, dataset.source_rows); });
}

void review_split(const data::Split& split, const data::Dataset& dataset, const LogSink& log) {
  for (const auto& [groups, kind] : {std::pair(&dataset.train.labels, "class"), {&split.strata.of, "stratum"}}) {
    const auto skews = data::skews(split.parts, *groups);
    const auto worst =
        std::ranges::max_element(skews, {}, [](data::Skew skew) { return skew.is_bad ? skew.distance : 0; });
    if (!worst->is_bad) continue;
    return log(
        Severity::warning,
        fmt::format("the workers' parts are badly skewed: {:.0f}% of worker {}'s samples would have to change their {} "
                    "to match the whole, which harms asynchronous training; set data.sharding to stratified",
                    100 * worst->distance, worst - skews.begin(), kind));
  }
}

}  // namespace paceline::train

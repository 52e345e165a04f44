#include "data/readers/record.hpp"

#include <xxhash.h>

#include <boost/unordered/unordered_flat_map.hpp>
#include <nlohmann/json.hpp>

#include "base/errors.hpp"

namespace paceline::data {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Normalisation, scale, mean, deviation)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Fingerprint, count, sum, smallest)

namespace {

using Json = nlohmann::json;

constexpr int record_version = 1;
constexpr std::size_t max_listed_ids = std::size_t{1} << 14;

}  // namespace

std::vector<SampleId> ids_of(std::span<const std::uint64_t> hashes, std::span<const std::uint32_t> labels) {
  boost::unordered_flat_map<std::uint64_t, std::uint32_t> times(hashes.size());
  std::vector<SampleId> ids(hashes.size());
  for (std::size_t sample = 0; sample < ids.size(); ++sample) {
    const auto hash = XXH3_64bits_withSeed(&hashes[sample], sizeof hashes[sample], labels[sample]);
    ids[sample] = XXH3_64bits_withSeed(&hash, sizeof hash, times[hash]++);
  }
  return ids;
}

Fingerprint::Fingerprint(std::span<const SampleId> ids)
    : count(ids.size()), smallest(std::min(ids.size(), max_listed_ids)) {
  for (const auto id : ids) sum += id;
  std::ranges::partial_sort_copy(ids, smallest);
}

void Fingerprint::require_within(std::span<const SampleId> ids, const std::string& origin) const {
  const auto found = std::ranges::count_if(
      ids, [&](SampleId id) { return id <= smallest.back() && std::ranges::binary_search(smallest, id); });
  if (found == std::ssize(smallest) && (ids.size() > count || Fingerprint(ids) == *this)) return;
  const auto lacking = smallest.size() == count ? std::to_string(std::ssize(smallest) - found) : "some";
  throw input_error("{} of the run's {} samples in {} have changed or are gone; samples may only be added", lacking,
                    count, origin);
}

std::string text_of(const Record& record) {
  return Json{{"version", record_version},
              {"layout", Json::parse(text_of(record.schema.layout))},
              {"normalisation", record.schema.normalisation},
              {"classes", record.schema.classes},
              {"train", record.train_source},
              {"test", record.test_source},
              {"test_share", record.test_share},
              {"validation_share", record.validation_share},
              {"held_for_test", record.held_for_test},
              {"held_for_validation", record.held_for_validation},
              {"copies_of_held", record.copies_of_held}}
      .dump();
}

Record record_of(std::string_view text) {
  Record record;
  try {
    const auto json = Json::parse(text);
    if (json.at("version") != record_version)
      throw input_error("its record of the data is of a later version; upgrade Paceline");
    record = {{layout_of(json.at("layout").dump()), json.at("normalisation"), json.at("classes")},
              json.at("train"),
              json.at("test"),
              json.at("test_share"),
              json.at("validation_share"),
              json.at("held_for_test"),
              json.at("held_for_validation"),
              json.at("copies_of_held")};
  } catch (const Json::exception&) {
    throw input_error("its record of the data is damaged");
  }
  const auto& [layout, normalisation, classes] = record.schema;
  const auto channels = layout.shape.value_or(Shape()).channels;
  if (normalisation.mean.size() != channels || normalisation.deviation.size() != channels || classes.empty() ||
      record.train_source.smallest.empty() || record.test_source.smallest.empty() != (record.test_source.count == 0)) {
    throw input_error("its record of the data is damaged");
  }
  return record;
}

}  // namespace paceline::data

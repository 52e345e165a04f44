#include "data/readers/split_file.hpp"

#include <xxhash.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <sstream>

#include <fmt/ranges.h>

#include "base/errors.hpp"
#include "data/readers/array_file.hpp"
#include "data/readers/classes.hpp"
#include "data/readers/collector.hpp"
#include "data/readers/sources.hpp"
#include "data/readers/table.hpp"
#include "data/strata.hpp"

namespace paceline::data {
namespace {

constexpr std::string_view version = "1";
constexpr std::uint32_t absent = ~0U;
constexpr std::uint32_t everyone = ~0U - 1;
constexpr std::size_t max_strata = std::size_t{1} << 20;
constexpr std::size_t max_workers = std::size_t{1} << 16;
constexpr std::array sample_names{"sample", "index", "id", "row", ""};
constexpr std::array stratum_names{"stratum", "strata", "cluster", "prediction"};

std::string fingerprint(const Samples& train) {
  const auto rows = XXH3_64bits(train.rows.data(), std::span(train.rows).size_bytes());
  return fmt::format("{:016x}", XXH3_64bits_withSeed(train.labels.data(), std::span(train.labels).size_bytes(), rows));
}

// What a file says, by the row of the source.
class Listing {
 public:
  Listing(std::string name, std::size_t source_rows)
      : name_(std::move(name)), strata_(source_rows, absent), workers_(strata_) {}

  void read_array(const Entry& file) {
    ArrayFile array(file, std::filesystem::temp_directory_path());
    if (array.rows() != strata_.size() || array.row_values() != 1) {
      throw input_error("{} must hold one stratum for each of {} samples", name_, strata_.size());
    }
    for (auto& stratum : strata_) {
      array.next();
      stratum = place_of(array.text(0));
    }
  }

  void read_table(const Entry& file) {
    Table table(file, {.any = {stratum_names.begin(), stratum_names.end()}});
    for (const Row& title : table.titles()) read_title(fmt::format("{}", fmt::join(title.cells, " ")));
    const auto first_of = [&](const auto& names) {
      for (const char* name : names) {
        if (const auto column = table.find(name)) return column;
      }
      return std::optional<std::size_t>();
    };
    auto sample = first_of(sample_names);
    auto stratum = first_of(stratum_names);
    const auto worker = table.find("worker");
    if (table.header().empty() && table.width() == 2) sample = 0;
    if (!stratum && table.width() == (sample ? 2U : 1U)) stratum = sample == 0U ? 1 : 0;
    if (!stratum) throw input_error("{} must have the columns sample and stratum, or only the strata", table.name());
    for (Row row; table.next(row); ++rows_read_) {
      const auto whole = [&](std::size_t column, std::size_t limit) {
        const double number = number_in(table.text(row, column)).value_or(-1);
        if (number >= 0 && number < static_cast<double>(limit) && number == std::floor(number)) {
          return static_cast<std::uint32_t>(number);
        }
        throw table.fault(row, fmt::format("{} holds {}, but must be from 0 to {}", table.describe(column),
                                           cited(row.cells[column]), limit - 1));
      };
      const std::size_t at = sample ? whole(*sample, strata_.size()) : rows_read_;
      if (at >= strata_.size()) throw table.fault(row, fmt::format("the data has only {} samples", strata_.size()));
      if (strata_[at] != absent) throw table.fault(row, fmt::format("sample {} is listed twice", at));
      strata_[at] = place_of(table.text(row, *stratum));
      if (worker) workers_[at] = lower(row.cells[*worker]) == "all" ? everyone : whole(*worker, max_workers);
    }
    if (!sample) counts_rows_ = true;
  }

  [[nodiscard]] Split split_of(const Samples& train, std::uint64_t seed) {
    if (counts_rows_ && rows_read_ != strata_.size()) {
      throw input_error("{} has {} strata, but the data has {} samples", name_, rows_read_, strata_.size());
    }
    const auto& sharding = title_["sharding"];
    Split split{manner_of(sharding), {}, sharding, seed};
    std::from_chars(title_["seed"].data(), title_["seed"].data() + title_["seed"].size(), split.seed);
    // Numbered by their names, so that the order of the rows does not matter.
    std::vector<std::uint32_t> ranks(places_.size());
    std::uint32_t rank = 0;
    for (const auto& [name, place] : places_) ranks[place] = rank++;
    Part copied;
    for (std::uint32_t sample = 0; sample < train.size(); ++sample) {
      const auto row = train.rows[sample];
      if (strata_[row] == absent) {
        throw input_error("{} has no stratum for sample {} (from 0); make it again with this job's data settings",
                          name_, row);
      }
      split.strata.of.push_back(ranks[strata_[row]]);
      if (workers_[row] == everyone) copied.push_back(sample);
      if (workers_[row] >= everyone) continue;
      split.parts.resize(std::max<std::size_t>(split.parts.size(), workers_[row] + 1));
      split.parts[workers_[row]].push_back(sample);
    }
    const bool holds_out_more = rows_read_ > train.size();
    if (!holds_out_more && title_.contains("labels") && title_["labels"] != fingerprint(train)) {
      throw input_error("{} was made for other labels, or another order of the samples; make it again", name_);
    }
    for (Part& part : split.parts) part.insert(part.end(), copied.begin(), copied.end());
    if ((holds_out_more && !sharding.empty()) || std::ranges::count(split.parts, Part()) > 0) split.parts.clear();
    return split;
  }

 private:
  void read_title(const std::string& title) {
    if (!title.starts_with(split_signature)) return;
    std::istringstream words(title.substr(split_signature.size()));
    for (std::string key, value; std::getline(words >> std::ws, key, '=') && words >> value;) title_[key] = value;
    if (title_["version"] != version) {
      throw input_error("{} is a split of version {}, but this Paceline reads {}; upgrade it", name_,
                        cited(title_["version"]), version);
    }
    if (title_["samples"] != std::to_string(strata_.size())) {
      throw input_error("{} was made for {} samples, but the data has {}; make it again", name_,
                        cited(title_["samples"]), strata_.size());
    }
  }

  std::uint32_t place_of(const std::string& text) {
    const auto number = number_in(text);
    const bool is_number = number && !std::isnan(*number);
    const auto place = places_.try_emplace({is_number ? *number : 0, class_key(text)}, places_.size()).first;
    if (places_.size() > max_strata) throw input_error("{} has more than {} strata", name_, max_strata);
    return place->second;
  }

  std::string name_;
  std::vector<std::uint32_t> strata_;
  std::vector<std::uint32_t> workers_;
  std::map<std::pair<double, std::string>, std::uint32_t> places_;
  std::map<std::string, std::string> title_;
  std::size_t rows_read_ = 0;
  bool counts_rows_ = false;  // A row's place in the file is its sample.
};

}  // namespace

std::vector<Part> Split::parts_for(std::size_t workers) const {
  return workers == parts.size() ? parts : deal(strata, workers, seed);
}

void write_split(std::ostream& file, const Split& split, const Samples& train, std::size_t source_rows) {
  std::vector<std::uint32_t> workers(train.size(), absent);
  for (std::uint32_t worker = 0; worker < split.parts.size(); ++worker) {
    for (const auto sample : split.parts[worker]) workers[sample] = workers[sample] == absent ? worker : everyone;
  }
  file << fmt::format("{} version={} sharding={} workers={} seed={} samples={} labels={}\nsample,stratum,worker\n",
                      split_signature, version, split.sharding.empty() ? "file" : split.sharding, split.parts.size(),
                      split.seed, source_rows, fingerprint(train));
  for (std::size_t sample = 0; sample < train.size(); ++sample) {
    file << fmt::format("{},{},{}\n", train.rows[sample], split.strata.of[sample],
                        workers[sample] == everyone ? "all" : std::to_string(workers[sample]));
  }
}

Split read_split(const std::filesystem::path& path, const Samples& train, std::size_t source_rows, std::uint64_t seed) {
  const Source source = find_sources(path).train;
  Listing listing(path.string(), source_rows);
  for (const Entry& file : source.files) {
    if (source.format == Format::arrays) {
      listing.read_array(file);
    } else if (source.files.size() == 1 || !std::filesystem::is_empty(file.path)) {  // Spark writes empty parts.
      listing.read_table(file);
    }
  }
  return listing.split_of(train, seed);
}

}  // namespace paceline::data

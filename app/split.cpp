#include <algorithm>
#include <chrono>

#include "app/commands.hpp"
#include "app/console.hpp"
#include "base/errors.hpp"
#include "base/files.hpp"
#include "train/job/job_file.hpp"
#include "train/problem.hpp"

namespace paceline::app {
namespace {

constexpr std::size_t shown_groups = 20;

// A row for each worker and a column for each group, which goes by its number if it has no name.
void show_balance(Console& console, std::string_view kind, const std::vector<data::Part>& parts,
                  const std::vector<std::uint32_t>& groups, std::span<const std::string> names) {
  std::vector<std::size_t> sizes(std::size_t{std::ranges::max(groups)} + 1);
  for (const auto group : groups) ++sizes[group];
  std::vector<std::string> rows{"worker   samples    skew"};
  const auto skews = data::skews(parts, groups);
  for (std::size_t worker = 0; worker < parts.size(); ++worker) {
    rows.push_back(fmt::format("{:6} {:9} {:6.1f}%", worker, parts[worker].size(), 100 * skews[worker].distance));
  }
  std::size_t present = 0;
  for (std::uint32_t group = 0; group < sizes.size(); ++group) {
    if (sizes[group] == 0 || ++present > shown_groups) continue;
    std::vector<std::string> cells{names.empty() ? std::to_string(group)
                                                 : fmt::format("{:.12}", printable(names[group]))};
    for (const auto& part : parts) {
      cells.push_back(
          std::to_string(std::ranges::count(part, group, [&](std::uint32_t sample) { return groups[sample]; })));
    }
    const auto width = std::ranges::max(cells, {}, &std::string::size).size() + 1;
    for (std::size_t row = 0; row < rows.size(); ++row) rows[row] += fmt::format("{:>{}}", cells[row], width);
  }
  console.line("");
  console.line(present > shown_groups ? fmt::format("by {} (the first {} of {}):", kind, shown_groups, present)
                                      : fmt::format("by {}:", kind));
  for (const auto& row : rows) console.line(row);
}

}  // namespace

int split_command(const SplitArguments& arguments) {
  if (arguments.job_file.empty()) throw input_error("JOB is empty; give the path of a job file");
  const train::Job job = train::load_job(arguments.job_file, arguments.overrides);
  require_replaceable(arguments.out, data::split_signature);
  Console console;
  const data::Dataset dataset = train::dataset_of(train::data_settings(job), std::nullopt, console.log());
  const auto start = std::chrono::steady_clock::now();
  const data::Split split = train::make_split(job, dataset);
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  train::save_split(arguments.out, split, dataset);

  console.line(fmt::format("dealt {} samples to {} worker{} in {:.2f} s ({}, seed {})", dataset.train.size(),
                           split.parts.size(), split.parts.size() == 1 ? "" : "s", time.count(), job.data.sharding,
                           split.seed));
  show_balance(console, "class", split.parts, dataset.train.labels, dataset.schema.classes);
  if (train::keeps_split(job)) show_balance(console, "cluster", split.parts, split.strata.of, {});
  console.line("");
  console.line("skew is the share of a part that would have to change to match the whole");
  train::review_split(split, dataset, console.log());
  const bool looks_like_a_name = arguments.out.find_first_of("/.") == std::string::npos;
  console.line(
      fmt::format("to train on this split, set data.sharding to {}{}", looks_like_a_name ? "./" : "", arguments.out));
  return status_done;
}

}  // namespace paceline::app

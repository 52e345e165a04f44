#include "runtime/checkpoint/chain.hpp"

#include <fstream>

#include "runtime/checkpoint/blocks.hpp"
#include "runtime/partition/row_format.hpp"

namespace paceline {
namespace {

// Empty unless all partitions have gone on from where they were, by as many clocks. A worker that dies between two
// shards' pushes can leave them a clock apart.
std::optional<std::uint64_t> clocks_between(const Chain::Table& then, const Chain::Table& now) {
  if (then.partitions.size() != now.partitions.size()) return std::nullopt;
  std::set<std::uint64_t> spans;
  for (std::size_t at = 0; at < now.partitions.size(); ++at) {
    const auto [before, after] = std::pair(then.partitions[at], now.partitions[at]);
    if (before.history != after.history || before.now > after.now) return std::nullopt;
    spans.insert(after.now - before.now);
  }
  return spans.size() == 1 ? std::optional(*spans.begin()) : std::nullopt;
}

// Empty unless each part is there, and ends with its checksum.
std::optional<std::uint64_t> bytes_of_link(const std::filesystem::path& folder, const Chain::Link& link) {
  std::uint64_t bytes = 0;
  for (const Part& part : link.parts) {
    std::ifstream file(folder / std::filesystem::path(part.name).filename(), std::ios::binary);
    std::uint64_t checksum = 0;
    file.seekg(-std::streamoff{sizeof checksum}, std::ios::end)
        .read(reinterpret_cast<char*>(&checksum), sizeof checksum);
    if (!file || checksum != part.checksum) return std::nullopt;
    bytes += static_cast<std::uint64_t>(file.tellg());
  }
  return bytes;
}

}  // namespace

std::set<std::string> Chain::part_names() const {
  std::set<std::string> names;
  for (const Link& link : earlier) {
    for (const Part& part : link.parts) names.insert(std::filesystem::path(part.name).filename());
  }
  return names;
}

std::optional<Block> Chain::aged(Block block, const Link& link) const {
  auto* sparse = std::get_if<RowBlock>(&block);
  if (sparse == nullptr) return std::nullopt;
  if (!tables.contains(sparse->table) || !link.clocks_since.contains(sparse->table))
    throw running_error("it has rows of table '{}', which the manifest lacks", sparse->table);
  SparseState& rows = sparse->rows;
  require_whole_rows(rows, "a block");
  rows.counts = {};
  if (rows.ages.empty()) return block;
  const auto clocks = link.clocks_since.at(sparse->table);
  std::vector<std::size_t> live;
  for (std::size_t place = 0; place < rows.ages.size(); ++place) {
    rows.ages[place] += clocks;
    if (rows.ages[place] < tables.at(sparse->table).expire_after) live.push_back(place);
  }
  keep_rows(rows, live);
  return block;
}

Chain next_chain(const std::filesystem::path& folder, Contents last, std::map<std::string, Chain::Table> tables) {
  Chain full{{}, std::move(tables)};
  std::vector<Chain::Link> links = std::move(last.chain.earlier);
  links.push_back({std::move(last.parts)});
  if (full.tables.empty() || full.tables.size() != last.chain.tables.size() || links.size() > Chain::max_increments)
    return full;
  for (const auto& [name, table] : full.tables) {
    const auto clocks = clocks_between(last.chain.tables[name], table);
    if (!clocks) return full;
    for (Chain::Link& link : links) link.clocks_since[name] += *clocks;
  }
  std::uint64_t first_bytes = 0;
  std::uint64_t later_bytes = 0;
  for (const Chain::Link& link : links) {
    const auto bytes = bytes_of_link(folder, link);
    if (!bytes) return full;
    (&link == &links.front() ? first_bytes : later_bytes) += *bytes;
  }
  return later_bytes >= first_bytes ? full : Chain{std::move(links), std::move(full.tables)};
}

}  // namespace paceline

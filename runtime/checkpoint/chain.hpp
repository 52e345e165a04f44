#pragma once

#include <filesystem>
#include <map>
#include <set>

#include "runtime/wire/calls.hpp"

namespace paceline {

/// A file beside a manifest.
struct Part {
  std::string name;
  std::uint64_t checksum = 0;
};

/// What an incremental checkpoint's manifest says besides its own parts. The first link has every row. Each later one
/// has the rows that had changed since the one before, and all counts and dense tables. No link lists the rows that
/// were dropped, since their ages show that.
struct Chain {
  struct Link {
    std::vector<Part> parts;
    std::map<std::string, std::uint64_t> clocks_since;  ///< By sparse table, until the manifest's own save.
  };
  struct Table {
    std::uint64_t expire_after = 0;
    std::vector<RowTime> partitions;
  };
  static constexpr std::size_t max_increments = 16;

  /// Of the links before the manifest's own.
  [[nodiscard]] std::set<std::string> part_names() const;
  /// What is left of a block of one of those links. Rows of a later link replace them.
  [[nodiscard]] std::optional<Block> aged(Block block, const Link& link) const;

  std::vector<Link> earlier;  ///< The oldest first.
  std::map<std::string, Table> tables;
};

/// The end of a manifest.
struct Contents {
  std::vector<Part> parts;
  Chain chain;
};

/// The links that a save of `tables` in `folder` can stand on, given the `last` save there. It has none, and so must be
/// full, if the tables have another history, if a link is missing, or if the increments are too many or as large as the
/// first link. This blocks.
[[nodiscard]] Chain next_chain(const std::filesystem::path& folder, Contents last,
                               std::map<std::string, Chain::Table> tables);

}  // namespace paceline

#pragma once

#include "runtime/checkpoint/file.hpp"
#include "runtime/control/router.hpp"
#include "runtime/wire/layout.hpp"

/// A worker's side of moving state: it takes blocks from the owners that hold them, and gives blocks to those that are
/// to. Memory is bounded either way. The coroutines throw PeerLost if an owner is lost.
namespace paceline {

/// A table, and where it lies in this epoch.
struct PlacedTable {
  /// The owners that together have each value once, and with `residuals` the workers that have those.
  [[nodiscard]] std::vector<Identity> sources(bool residuals) const;

  std::uint32_t index = 0;
  TableSpec spec;
  std::vector<Identity> owners;  ///< By Chunk::owner or shard_of(), unless each has all.
  std::vector<Identity> members;
  Clock clock;
  std::uint64_t samples = 0;
  std::vector<Identity> backups;  ///< Of a closed ring: they stand in for owners that are gone.
  bool has_diverged = false;      ///< Each owner has all of it, but with values of its own.
};

enum class SaveAs : std::uint8_t { file, folder, chain };

/// Some tables as they were at one moment, while training goes on. It can be read once. The owners let go when this is
/// destroyed, which may be on any thread.
class PinnedTables {
 public:
  explicit PinnedTables(Router& router)
      : role_(router.role().shared_from_this()), router_(router), id_(router.new_id()) {}
  PinnedTables(const PinnedTables&) = delete;
  PinnedTables& operator=(const PinnedTables&) = delete;
  ~PinnedTables();

  awaitable<void> pin(std::vector<PlacedTable> tables, bool retired = false);
  /// An owner's next blocks, or nothing at the end. See ExportRequest for `draft`.
  awaitable<std::optional<Reply>> next(std::string draft = "");
  awaitable<Snapshot> snapshot(Snapshot spare);
  /// Before write(): makes this an incremental save into `draft`, whose folder has the `last` save.
  awaitable<void> extend_chain(CheckpointDraft& draft, std::function<Contents()> last);
  /// Into `file`, but for the parts that owners write beside a `draft`. Errors do not name the file.
  awaitable<void> write(std::filesystem::path file, std::string draft);
  awaitable<void> save(std::filesystem::path path, SaveAs form);

  Snapshot outline;

 private:
  std::shared_ptr<Role> role_;
  Router& router_;
  std::uint64_t id_;
  std::map<Identity, PinRequest> owners_;
  std::deque<Router::Ticket> exporting_;
  bool has_begun_ = false;
  std::map<std::string, std::pair<std::uint32_t, Chain::Table>> sparse_;  // With their indices.
  std::optional<Chain> chain_;
  std::map<std::uint32_t, std::uint64_t> changed_within_;
};

class Installer {
 public:
  enum class Reset : std::uint8_t { owners, residuals_too };

  Installer(Router& router, std::vector<PlacedTable> tables);

  /// Comes first, and gives the tables their `samples`.
  awaitable<void> restart(Reset reset);
  /// A block of another table is passed over.
  awaitable<void> add(Block block);
  /// Until all but `unanswered` are installed.
  awaitable<void> finish(std::size_t unanswered = 0);

 private:
  void send(const PlacedTable& table, const std::vector<Identity>& owners, Request request);
  void add_dense(const PlacedTable& table, const DenseBlock& block);
  void add_rows(const PlacedTable& table, const SparseState& rows);

  Router& router_;
  std::vector<PlacedTable> tables_;
  std::map<std::uint32_t, Layout> layouts_;
  std::map<std::uint32_t, std::vector<std::vector<Identity>>> holders_;  // By table and Chunk::owner.
  std::deque<std::pair<const PlacedTable*, Router::Ticket>> sent_;
  std::map<const PlacedTable*, std::pair<std::uint32_t, std::uint64_t>> left_out_;  // A full shard, and how many rows.
};

/// Those of `tables` that `outline` has, with its clocks and samples.
[[nodiscard]] std::vector<PlacedTable> as_saved(std::vector<PlacedTable> tables, const Snapshot& outline);
/// In place of the state of those `tables` that it has. It must have passed require_fit().
awaitable<void> install(Router& router, std::vector<PlacedTable> tables, const SavedState& saved);

}  // namespace paceline

#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <paceline/error.hpp>
#include <paceline/options.hpp>
#include <paceline/plan.hpp>
#include <paceline/snapshot.hpp>
#include <paceline/sparse_table.hpp>
#include <paceline/table.hpp>

namespace paceline {

class PinnedTables;
class WorkerRole;

/// A job's tables as they were at a cut. Their owners keep that version while training goes on, until this is saved or
/// dropped, and a worker that owns some of it waits to leave. Worker's executor only.
class Pin {
 public:
  Pin(Pin&&) noexcept = default;

  /// Names, shapes, clocks and samples, with no values.
  [[nodiscard]] const Snapshot& outline() const;
  /// Streams it into one file. If `sharded`, it makes a folder, in which each owner that sees that writes its own part.
  /// Either appears whole or not at all. `texts` stand in for Snapshot::workers. Throws Error, and the job goes on.
  [[nodiscard]] boost::asio::awaitable<void> save(std::filesystem::path path, bool sharded = false,
                                                  std::optional<std::vector<std::string>> texts = {});
  /// As a sharded save, but of the sparse tables it writes only the rows that have changed since this job last made
  /// this call for `folder`. After 16 such increments, or once they are as large as the full save, it makes a full one.
  [[nodiscard]] boost::asio::awaitable<void> save_incremental(std::filesystem::path folder,
                                                              std::optional<std::vector<std::string>> texts = {});

 private:
  friend class Worker;
  explicit Pin(std::shared_ptr<PinnedTables> tables) : tables_(std::move(tables)) {}

  std::shared_ptr<PinnedTables> tables_;
};

/// What a job has outlived, as of its last cut.
struct Failovers {
  std::uint32_t shards_lost = 0;
  std::uint32_t coordinators_lost = 0;
  double longest_stall_seconds = 0;  ///< From a lost shard's last word to this worker until its backup answered.
};

/// One worker of a job. It lives on the io_context that it joined from, which one thread must run and nothing may
/// block: hand long computations to run_on(). Once the job has failed or has evicted this worker, every call throws
/// the Error that says why, and the weights are undefined.
class Worker {
 public:
  /// Returns when every worker and shard is there. A late worker (see Options::next_rank) then declares the job's
  /// tables in their order; the last of those calls waits for the others' next cut, and it enters there.
  [[nodiscard]] static boost::asio::awaitable<Worker> join(Options options);

  Worker(Worker&&) noexcept = default;
  Worker& operator=(Worker&&) = delete;
  /// Fails the job, unless leave() was awaited.
  ~Worker();

  [[nodiscard]] std::uint32_t rank() const;
  /// How many ranks there are, including those that are gone.
  [[nodiscard]] std::uint32_t workers() const;
  /// The ranks that were at the last cut and have not been evicted since, rising.
  [[nodiscard]] std::vector<std::uint32_t> members() const;
  /// How many workers the job has evicted.
  [[nodiscard]] std::uint32_t lost() const;
  [[nodiscard]] Failovers failovers() const;
  /// What each worker brought to the last cut, by rank. This is how a late worker learns where the others stand.
  [[nodiscard]] std::vector<std::string> states() const;
  /// Whether the coordinator has asked the workers to save and leave, as `paceline train` does on a signal. It then
  /// calls for a cut.
  [[nodiscard]] bool asked_to_stop() const;
  /// The transport of each link that carries tensors.
  [[nodiscard]] std::vector<Transport> transports() const;
  /// False if one of those may leave this host in clear, true if otherwise one is encrypted, and else nothing.
  [[nodiscard]] std::optional<bool> encrypted() const;

  /// Declares a table. Every worker makes this call, with the same plan and the same tensors in any order. Each
  /// chooses for itself whether its copy lies on a GPU.
  [[nodiscard]] boost::asio::awaitable<Table> dense(std::string name, std::vector<TensorSpec> tensors, Rule rule,
                                                    Consistency consistency, Schedule schedule = {},
                                                    std::optional<Gpu> gpu = {});
  /// The same for a sparse table, whose consistency is bsp(), ssp() or asp().
  template <RowElement Element = float>
  [[nodiscard]] boost::asio::awaitable<SparseTable<Element>> sparse(std::string name, RowSpec rows, Rule rule,
                                                                    Consistency consistency, Schedule schedule = {}) {
    return declare_sparse<Element>(role_, std::move(name), rows, rule, consistency, schedule);
  }

  /// Has this worker's next push set StepResult::cut_due for all.
  void call_cut();
  /// Waits between steps until every worker has come to a cut, by this call or one of those below, and holds nobody
  /// back meanwhile. All then have the same weights and clocks. Returns each worker's `state` (up to 1 MiB), by rank.
  [[nodiscard]] boost::asio::awaitable<std::vector<std::string>> cut(std::string state = {});
  /// A cut at which this worker also copies out every table.
  [[nodiscard]] boost::asio::awaitable<Snapshot> snapshot(std::string state = {});
  /// The same, but quicker, since it takes over the memory of an earlier snapshot.
  [[nodiscard]] boost::asio::awaitable<Snapshot> snapshot(std::string state, Snapshot&& spare);
  /// A cut at which this worker pins some tables, or all.
  [[nodiscard]] boost::asio::awaitable<Pin> pin(std::string state = {}, std::vector<std::string> tables = {});
  /// A cut at which every table takes its state from `snapshot`; if several workers call it, from the lowest rank's.
  /// A slot of the rule that the snapshot lacks starts afresh.
  [[nodiscard]] boost::asio::awaitable<void> load(Snapshot snapshot);
  /// The same, streamed from a checkpoint's file or folder. It is checked first. Returns its Snapshot::workers.
  [[nodiscard]] boost::asio::awaitable<std::vector<std::string>> resume(std::filesystem::path path);
  /// A cut at which a table takes another plan; if several workers call it, the lowest rank's. Its weights, clock and
  /// samples carry over, and so does the rule's state if the rule is the same. A late worker declares the first plan.
  [[nodiscard]] boost::asio::awaitable<void> replan(const Table& table, Rule rule, Consistency consistency,
                                                    Schedule schedule = {}, std::string state = {});

  /// Sends bytes of any size to some workers, which may receive them until their next cut. It returns when all but the
  /// last 8 MiB are taken. A worker makes one of these three calls at a time.
  [[nodiscard]] boost::asio::awaitable<void> send(std::set<std::uint32_t> ranks, std::string bytes);
  /// That worker's next message. It must send one. Empty if it is lost: then come to a cut, and try again.
  [[nodiscard]] boost::asio::awaitable<std::optional<std::string>> receive(std::uint32_t rank);
  /// One worker runs `function` on the states of the last cut, by rank, and all that ask get its result.
  [[nodiscard]] boost::asio::awaitable<std::string> reduce(
      std::function<std::string(const std::vector<std::string>&)> function);

  /// These three add to the report, if there is an Options::run_folder: a point of a curve, after the job has trained
  /// on `samples`; a fact, such as a setting; and a moment, such as a "checkpoint". Texts are cut at 4 KiB.
  void record(std::string_view name, double value, std::uint64_t samples);
  void record(std::string_view name, std::string_view text);
  void mark(std::string_view text);

  /// The others go on without this worker. The job ends when the last has left.
  [[nodiscard]] boost::asio::awaitable<void> leave();
  /// Returns once this worker has left, or throws as soon as it has failed, even while its program computes.
  [[nodiscard]] boost::asio::awaitable<void> ended() const;
  /// Fails the job, and every role reports `cause`.
  void abort(const std::string& cause, Error::Kind kind = Error::Kind::running);

 private:
  friend class WorkerRole;
  explicit Worker(std::shared_ptr<WorkerRole> role) : role_(std::move(role)) {}

  static boost::asio::awaitable<Pin> pin_at_cut(std::shared_ptr<WorkerRole> role, std::string state,
                                                std::vector<std::string> tables);
  template <RowElement Element>
  static boost::asio::awaitable<SparseTable<Element>> declare_sparse(std::shared_ptr<WorkerRole> role, std::string name,
                                                                     RowSpec rows, Rule rule, Consistency consistency,
                                                                     Schedule schedule);

  std::shared_ptr<WorkerRole> role_;
};

}  // namespace paceline

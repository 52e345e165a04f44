#pragma once

#include <memory>
#include <string>
#include <vector>

#include <paceline/options.hpp>
#include <paceline/plan.hpp>
#include <paceline/snapshot.hpp>
#include <paceline/table.hpp>

namespace paceline {

class WorkerRole;

/// One worker of a job. It lives on the io_context that it joined from, which one thread must run and nothing may
/// block: hand long computations to run_on(). Once the job has failed, every call throws the Error that ended it,
/// and the weights are undefined.
class Worker {
 public:
  /// Returns when every worker and shard is there.
  [[nodiscard]] static boost::asio::awaitable<Worker> join(Options options);

  Worker(Worker&&) noexcept = default;
  Worker& operator=(Worker&&) = delete;
  /// Fails the job, unless leave() was awaited.
  ~Worker();

  [[nodiscard]] std::uint32_t rank() const;
  [[nodiscard]] std::uint32_t workers() const;
  /// The transport of each link that carries tensors.
  [[nodiscard]] std::vector<Transport> transports() const;

  /// Declares a table. Every worker makes this call, with the same plan and the same tensors in any order.
  [[nodiscard]] boost::asio::awaitable<Table> dense(std::string name, std::vector<TensorSpec> tensors, Rule rule,
                                                    Consistency consistency, Schedule schedule = {});

  /// Waits between steps until every worker has come to a cut, by this call or one of the next two, and holds nobody
  /// back meanwhile. All then have the same weights and clocks. Returns each worker's `state` (up to 1 MiB), by rank.
  [[nodiscard]] boost::asio::awaitable<std::vector<std::string>> cut(std::string state = {});
  /// A cut at which this worker also copies out every table.
  [[nodiscard]] boost::asio::awaitable<Snapshot> snapshot(std::string state = {});
  /// A cut at which every table takes its state from `snapshot`; if several workers call it, from the lowest rank's.
  /// A slot of the rule that the snapshot lacks starts afresh.
  [[nodiscard]] boost::asio::awaitable<void> load(Snapshot snapshot);

  /// The others go on without this worker. The job ends when the last has left.
  [[nodiscard]] boost::asio::awaitable<void> leave();
  /// Fails the job, and every role reports `cause`.
  void abort(const std::string& cause);

 private:
  friend class WorkerRole;
  explicit Worker(std::shared_ptr<WorkerRole> role) : role_(std::move(role)) {}

  std::shared_ptr<WorkerRole> role_;
};

}  // namespace paceline

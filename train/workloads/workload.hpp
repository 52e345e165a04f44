#pragma once

#include <boost/asio/thread_pool.hpp>
#include <paceline/worker.hpp>

#include "train/progress.hpp"

namespace paceline::train {

using boost::asio::awaitable;

/// Of the table in which each worker keeps what only it changes.
constexpr const char* own_table_name = "parts";

/// A problem whose items (ratings, documents, coordinates) are shared out among the workers. They all read and add to
/// one table. What belongs to a worker's own items is written to a second one before each cut, so a snapshot holds
/// everything, and any number of workers can go on from it. In both tables the keys count from 0.
class Workload {
 public:
  struct Score {
    double objective = 0;
    std::optional<double> test_loss;
  };
  /// What a step needs to know of the job.
  struct Moment {
    std::size_t batch = 0;
    double rate_factor = 1;
    std::chrono::duration<double, std::milli> delay{};
  };
  struct Stride {
    ClockResult result;
    double wait_seconds = 0;
  };

  Workload() = default;
  Workload(const Workload&) = delete;
  Workload& operator=(const Workload&) = delete;
  virtual ~Workload() = default;

  [[nodiscard]] virtual std::size_t items() const = 0;
  /// All that the tables' shapes and meaning depend on.
  [[nodiscard]] virtual std::string description() const = 0;
  [[nodiscard]] virtual bool is_described_by(const std::string& text) const { return text == description(); }

  // These block.

  /// Fills tables that are empty with a start. Otherwise it makes the shared one agree with the other again, since a
  /// lost worker's last steps are only in the former. Throws Error if they are not this workload's.
  virtual void repair(SparseState& shared, SparseState& own) const = 0;
  [[nodiscard]] virtual Score score(const SparseState& shared, const SparseState& own) const = 0;
  /// Returns lines for the user.
  [[nodiscard]] virtual std::vector<std::string> save(const SparseState& shared, const SparseState& own,
                                                      const RunFolder& folder) const = 0;

  // These run on the worker's loop, and do their arithmetic on `compute`.

  virtual awaitable<void> declare(Worker& worker, Consistency consistency) = 0;
  virtual awaitable<void> take_part(Share share, std::size_t batch, boost::asio::thread_pool& compute) = 0;
  /// One clock. With a batch of 0 it needs no part.
  virtual awaitable<Stride> step(Moment moment, boost::asio::thread_pool& compute) = 0;
  /// Returns the bytes that it pushed.
  virtual awaitable<std::uint64_t> write_part_back(boost::asio::thread_pool& compute) = 0;
  [[nodiscard]] virtual std::uint64_t clocks() const = 0;
  [[nodiscard]] virtual std::uint64_t samples() const = 0;
};

/// Reads the job's data. Throws Error, naming the setting.
[[nodiscard]] std::unique_ptr<Workload> make_workload(const Job& job, const LogSink& log);

}  // namespace paceline::train

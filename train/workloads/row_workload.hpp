#pragma once

#include <random>

#include "train/workloads/workload.hpp"

namespace paceline::train {

struct RowCount {
  std::size_t rows = 0;
  std::size_t width = 0;
};

/// Does a workload's reading and pushing, so that the workload itself only changes numbers in place.
template <RowElement Element>
class RowWorkload : public Workload {
 public:
  void repair(SparseState& shared, SparseState& own) const final;
  awaitable<void> declare(Worker& worker, Consistency consistency) final;
  awaitable<void> take_part(Share share, std::size_t batch, boost::asio::thread_pool& compute) final;
  awaitable<Stride> step(Moment moment, boost::asio::thread_pool& compute) final;
  awaitable<std::uint64_t> write_part_back(boost::asio::thread_pool& compute) final;
  [[nodiscard]] std::uint64_t clocks() const final { return tables_.front().clocks(); }
  [[nodiscard]] std::uint64_t samples() const final { return tables_.front().samples(); }

 protected:
  using Random = std::mt19937_64;

  explicit RowWorkload(Job job) : job_(std::move(job)) {}

  /// Throws Error if they are past the limit. `remedy` names the setting.
  void set_tables(RowCount shared, RowCount own, std::string_view remedy);

  /// Both hold zeros.
  virtual void start(std::span<Element> shared, std::span<Element> own, Random& random) const = 0;
  virtual void derive_shared(std::span<Element> shared, std::span<const Element> own) const = 0;
  /// The items of a part, and the keys of its rows, which no other part changes an element of.
  virtual void choose_part(Share share, std::vector<std::uint32_t>& items, std::vector<RowKey>& keys) = 0;
  /// Calls want() for each shared row that learn() will use.
  virtual void list_rows(std::span<const std::uint32_t> batch) = 0;
  virtual void learn(std::span<const std::uint32_t> batch, double rate_factor, Random& random) = 0;

  void want(RowKey key);
  [[nodiscard]] std::span<Element> shared_row(RowKey key) {
    return std::span(shared_.now).subspan((slots_[key] - 1) * shared_count_.width, shared_count_.width);
  }
  /// All that were wanted, one after another.
  [[nodiscard]] std::span<Element> shared_rows() { return shared_.now; }
  /// Those of choose_part(), one after another.
  [[nodiscard]] std::span<Element> own_rows() { return own_.now; }
  [[nodiscard]] const Job& job() const { return job_; }
  [[nodiscard]] Share share() const { return share_; }
  [[nodiscard]] std::size_t part_size() const { return part_.size(); }

 private:
  struct Rows {
    std::vector<RowKey> keys;
    std::vector<Element> as_read;
    std::vector<Element> now;
  };

  /// Of `count` rows from `first`, those that differ from how they were read. It takes the change for made.
  void take_changes(Rows& rows, std::size_t width, std::size_t first, std::size_t count);

  Job job_;
  RowCount shared_count_;
  RowCount own_count_;
  std::vector<SparseTable<Element>> tables_;  // The shared one first.

  Share share_;
  std::vector<std::uint32_t> part_;
  std::size_t cursor_ = 0;
  std::vector<std::uint32_t> batch_;
  std::vector<std::uint32_t> slots_;  // By key: its place in `shared_` from 1, or 0.
  Rows shared_;
  Rows own_;
  std::vector<RowKey> changed_keys_;
  std::vector<Element> changes_;
};

/// From 0 up to 1. The standard library's distributions differ between its makers.
[[nodiscard]] inline double uniform_draw(std::mt19937_64& random) {
  return static_cast<double>(random() >> 11) * 0x1p-53;
}
/// Tells data of one shape from other data.
[[nodiscard]] std::string checksum_of(std::span<const std::byte> bytes);
/// One to a line.
void write_lines(const std::filesystem::path& path, std::span<const std::string> lines);

[[nodiscard]] std::unique_ptr<Workload> make_factorisation(const Job& job, const LogSink& log);
[[nodiscard]] std::unique_ptr<Workload> make_topic_model(const Job& job, const LogSink& log);
[[nodiscard]] std::unique_ptr<Workload> make_lasso(const Job& job, const LogSink& log);

}  // namespace paceline::train

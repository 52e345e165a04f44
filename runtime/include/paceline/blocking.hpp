#pragma once

#include <memory>
#include <utility>

#include <paceline/subscriber.hpp>
#include <paceline/worker.hpp>

/// Worker, its tables and Subscriber for programs without coroutines: each call waits for its namesake, which runs on
/// an event loop with a thread of its own. A forked child may drop these objects, but not use them.
namespace paceline::blocking {

class Loop;

class Step {
 public:
  void ready(std::size_t tensor) { step_.ready(tensor); }
  void unused(std::size_t tensor) { step_.unused(tensor); }
  StepResult finish();

 private:
  friend class Table;
  Step(std::shared_ptr<Loop> loop, paceline::Step step) : loop_(std::move(loop)), step_(std::move(step)) {}

  std::shared_ptr<Loop> loop_;
  paceline::Step step_;
};

class Table {
 public:
  [[nodiscard]] std::span<const float> weights(std::size_t tensor) const { return table_.weights(tensor); }
  [[nodiscard]] std::span<float> gradient(std::size_t tensor) const { return table_.gradient(tensor); }
  [[nodiscard]] std::span<const float> weights_on_host(std::size_t tensor) const {
    return table_.weights_on_host(tensor);
  }
  [[nodiscard]] std::string gpu_path() const { return table_.gpu_path(); }
  [[nodiscard]] std::uint64_t clock() const { return table_.clock(); }
  [[nodiscard]] std::uint64_t samples() const { return table_.samples(); }

  [[nodiscard]] Step begin(std::uint64_t samples);
  [[nodiscard]] Step begin_fragment(std::uint32_t fragment, std::uint64_t samples);
  [[nodiscard]] std::uint32_t fragment_of(std::size_t tensor) const { return table_.fragment_of(tensor); }
  StepResult push_pull(std::uint64_t samples);
  StepResult push(std::uint64_t samples);
  StepResult pull();
  StepResult pull_stored();
  void skip_look_ahead(bool skips) const { table_.skip_look_ahead(skips); }
  void set_push_order(std::span<const std::size_t> tensors);

 private:
  friend class Worker;
  Table(std::shared_ptr<Loop> loop, paceline::Table table) : loop_(std::move(loop)), table_(std::move(table)) {}

  std::shared_ptr<Loop> loop_;
  paceline::Table table_;
};

template <RowElement Element>
class SparseTable {
 public:
  [[nodiscard]] std::vector<Element> read_row(RowKey key, std::optional<std::uint32_t> staleness = {});
  void read_rows(std::span<const RowKey> keys, std::span<Element> rows, std::optional<std::uint32_t> staleness = {});
  void prefetch(std::span<const RowKey> keys, ForClock clock = ForClock::next);
  void inc(RowKey key, std::size_t element, Element value);
  void inc_rows(std::span<const RowKey> keys, std::span<const Element> rows);
  ClockResult clock(std::uint64_t samples = 1);
  [[nodiscard]] std::uint64_t clocks() const { return table_.clocks(); }
  [[nodiscard]] std::uint64_t samples() const { return table_.samples(); }

 private:
  friend class Worker;
  SparseTable(std::shared_ptr<Loop> loop, paceline::SparseTable<Element> table)
      : loop_(std::move(loop)), table_(std::move(table)) {}

  std::shared_ptr<Loop> loop_;
  paceline::SparseTable<Element> table_;
};

class Worker {
 public:
  /// Joins the job.
  explicit Worker(Options options);

  [[nodiscard]] std::uint32_t rank() const { return worker_.rank(); }
  [[nodiscard]] std::uint32_t workers() const { return worker_.workers(); }
  [[nodiscard]] std::vector<std::uint32_t> members() const;
  [[nodiscard]] std::vector<std::string> states() const { return worker_.states(); }

  [[nodiscard]] Table dense(std::string name, std::vector<TensorSpec> tensors, Rule rule, Consistency consistency,
                            Schedule schedule = {}, std::optional<Gpu> gpu = {});
  template <RowElement Element = float>
  [[nodiscard]] SparseTable<Element> sparse(std::string name, RowSpec rows, Rule rule, Consistency consistency,
                                            Schedule schedule = {});
  void call_cut();
  std::vector<std::string> cut(std::string state = {});
  [[nodiscard]] Snapshot snapshot(std::string state = {});
  void load(Snapshot snapshot);
  /// pin(), and then Pin::save(). The other workers go on after the cut.
  void save(std::filesystem::path path, bool sharded = false, std::string state = {});
  void save_incremental(std::filesystem::path folder, std::string state = {});
  std::vector<std::string> resume(std::filesystem::path path);
  void replan(const Table& table, Rule rule, Consistency consistency, Schedule schedule = {}, std::string state = {});
  void record(std::string_view name, double value, std::uint64_t samples);
  void record(std::string_view name, std::string_view text);
  void mark(std::string_view text);
  void leave();

 private:
  std::shared_ptr<Loop> loop_;
  paceline::Worker worker_;
};

class Subscriber {
 public:
  /// Connects to the job.
  Subscriber(Options options, std::string table);

  [[nodiscard]] std::size_t width() const { return subscriber_.width(); }
  [[nodiscard]] std::map<std::string, std::vector<std::size_t>> shapes() const { return subscriber_.shapes(); }
  void read_rows(std::span<const RowKey> keys, std::span<float> rows);
  void read_rows(std::span<const RowKey> keys, std::span<std::int32_t> rows);
  bool pull();
  [[nodiscard]] std::span<const float> weights(const std::string& tensor) const { return subscriber_.weights(tensor); }
  [[nodiscard]] std::uint64_t version() const { return subscriber_.version(); }
  [[nodiscard]] std::map<std::uint32_t, std::uint64_t> clocks() const { return subscriber_.clocks(); }

 private:
  std::shared_ptr<Loop> loop_;
  paceline::Subscriber subscriber_;
};

}  // namespace paceline::blocking

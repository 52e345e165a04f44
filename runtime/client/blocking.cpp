#include <paceline/blocking.hpp>

#include "runtime/client/blocking_loop.hpp"

namespace paceline::blocking {

StepResult Step::finish() { return loop_->wait(step_.finish()); }

Step Table::begin(std::uint64_t samples) {
  return {loop_, loop_->call([&] { return table_.begin(samples); })};
}
Step Table::begin_fragment(std::uint32_t fragment, std::uint64_t samples) {
  return {loop_, loop_->call([&] { return table_.begin_fragment(fragment, samples); })};
}
StepResult Table::push_pull(std::uint64_t samples) { return loop_->wait(table_.push_pull(samples)); }
StepResult Table::push(std::uint64_t samples) { return loop_->wait(table_.push(samples)); }
StepResult Table::pull() { return loop_->wait(table_.pull()); }

StepResult Table::pull_stored() { return loop_->wait(table_.pull_stored()); }

void Table::set_push_order(std::span<const std::size_t> tensors) {
  loop_->call([&] { table_.set_push_order(tensors); });
}

template <RowElement Element>
std::vector<Element> SparseTable<Element>::read_row(RowKey key, std::optional<std::uint32_t> staleness) {
  return loop_->wait(table_.read_row(key, staleness));
}
template <RowElement Element>
void SparseTable<Element>::read_rows(std::span<const RowKey> keys, std::span<Element> rows,
                                     std::optional<std::uint32_t> staleness) {
  loop_->wait(table_.read_rows(keys, rows, staleness));
}
template <RowElement Element>
void SparseTable<Element>::prefetch(std::span<const RowKey> keys, ForClock clock) {
  loop_->call([&] { table_.prefetch(keys, clock); });
}
template <RowElement Element>
void SparseTable<Element>::inc(RowKey key, std::size_t element, Element value) {
  loop_->call([&] { table_.inc(key, element, value); });
}
template <RowElement Element>
void SparseTable<Element>::inc_rows(std::span<const RowKey> keys, std::span<const Element> rows) {
  loop_->call([&] { table_.inc_rows(keys, rows); });
}
template <RowElement Element>
ClockResult SparseTable<Element>::clock(std::uint64_t samples) {
  return loop_->wait(table_.clock(samples));
}

template <RowElement Element>
SparseTable<Element> Worker::sparse(std::string name, RowSpec rows, Rule rule, Consistency consistency,
                                    Schedule schedule) {
  return {loop_, loop_->wait(worker_.sparse<Element>(std::move(name), rows, rule, consistency, schedule))};
}

template class SparseTable<float>;
template class SparseTable<std::int32_t>;
template SparseTable<float> Worker::sparse(std::string, RowSpec, Rule, Consistency, Schedule);
template SparseTable<std::int32_t> Worker::sparse(std::string, RowSpec, Rule, Consistency, Schedule);

Worker::Worker(Options options)
    : loop_(Loop::make()), worker_(loop_->wait(paceline::Worker::join(std::move(options)))) {}

std::vector<std::uint32_t> Worker::members() const {
  return loop_->call([this] { return worker_.members(); });
}
void Worker::call_cut() {
  loop_->call([this] { worker_.call_cut(); });
}

Table Worker::dense(std::string name, std::vector<TensorSpec> tensors, Rule rule, Consistency consistency,
                    Schedule schedule, std::optional<Gpu> gpu) {
  return {loop_, loop_->wait(worker_.dense(std::move(name), std::move(tensors), rule, consistency, schedule, gpu))};
}

std::vector<std::string> Worker::cut(std::string state) { return loop_->wait(worker_.cut(std::move(state))); }
Snapshot Worker::snapshot(std::string state) { return loop_->wait(worker_.snapshot(std::move(state))); }
void Worker::load(Snapshot snapshot) { loop_->wait(worker_.load(std::move(snapshot))); }
void Worker::save(std::filesystem::path path, bool sharded, std::string state) {
  loop_->wait(loop_->wait(worker_.pin(std::move(state))).save(std::move(path), sharded));
}
void Worker::save_incremental(std::filesystem::path folder, std::string state) {
  loop_->wait(loop_->wait(worker_.pin(std::move(state))).save_incremental(std::move(folder)));
}
std::vector<std::string> Worker::resume(std::filesystem::path path) {
  return loop_->wait(worker_.resume(std::move(path)));
}
void Worker::replan(const Table& table, Rule rule, Consistency consistency, Schedule schedule, std::string state) {
  loop_->wait(worker_.replan(table.table_, rule, consistency, schedule, std::move(state)));
}
void Worker::record(std::string_view name, double value, std::uint64_t samples) {
  loop_->call([&] { worker_.record(name, value, samples); });
}
void Worker::record(std::string_view name, std::string_view text) {
  loop_->call([&] { worker_.record(name, text); });
}
void Worker::mark(std::string_view text) {
  loop_->call([&] { worker_.mark(text); });
}
void Worker::leave() { loop_->wait(worker_.leave()); }

Subscriber::Subscriber(Options options, std::string table)
    : loop_(Loop::make()),
      subscriber_(loop_->wait(paceline::Subscriber::connect(std::move(options), std::move(table)))) {}

void Subscriber::read_rows(std::span<const RowKey> keys, std::span<float> rows) {
  loop_->wait(subscriber_.read_rows(keys, rows));
}
void Subscriber::read_rows(std::span<const RowKey> keys, std::span<std::int32_t> rows) {
  loop_->wait(subscriber_.read_rows(keys, rows));
}
bool Subscriber::pull() { return loop_->wait(subscriber_.pull()); }

}  // namespace paceline::blocking

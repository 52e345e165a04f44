// SparseTable, as a typed handle on WorkerRows. As with Table, its coroutines hold the table.

#include "runtime/client/worker_role.hpp"
#include "runtime/client/worker_rows.hpp"

namespace paceline {
namespace {

using RowsPointer = std::shared_ptr<WorkerRows>;

awaitable<void> read_batch(RowsPointer table, std::span<const RowKey> keys, std::span<std::byte> rows,
                           std::optional<std::uint32_t> staleness) {
  co_await table->read(keys, rows, staleness);
}

template <class Element>
awaitable<std::vector<Element>> read_one(RowsPointer table, RowKey key, std::optional<std::uint32_t> staleness) {
  std::vector<Element> row(table->format().shape.width);
  co_await table->read(std::span(&key, 1), std::as_writable_bytes(std::span(row)), staleness);
  co_return row;
}

awaitable<ClockResult> end_clock(RowsPointer table, std::uint64_t samples) {
  co_return co_await table->end_clock(samples);
}

}  // namespace

template <RowElement Element>
awaitable<std::vector<Element>> SparseTable<Element>::read_row(RowKey key,
                                                               std::optional<std::uint32_t> staleness) const {
  return read_one<Element>(table_, key, staleness);
}

template <RowElement Element>
awaitable<void> SparseTable<Element>::read_rows(std::span<const RowKey> keys, std::span<Element> rows,
                                                std::optional<std::uint32_t> staleness) const {
  return read_batch(table_, keys, std::as_writable_bytes(rows), staleness);
}

template <RowElement Element>
void SparseTable<Element>::inc(RowKey key, std::size_t element, Element value) const {
  table_->inc(key, element, &value);
}

template <RowElement Element>
void SparseTable<Element>::inc_rows(std::span<const RowKey> keys, std::span<const Element> rows) const {
  table_->inc(keys, std::as_bytes(rows));
}

template <RowElement Element>
awaitable<ClockResult> SparseTable<Element>::clock(std::uint64_t samples) const {
  return end_clock(table_, samples);
}

template <RowElement Element>
std::uint64_t SparseTable<Element>::clocks() const {
  return table_->clock().value;
}

template <RowElement Element>
std::uint64_t SparseTable<Element>::samples() const {
  return table_->samples();
}

template <RowElement Element>
awaitable<SparseTable<Element>> Worker::declare_sparse(std::shared_ptr<WorkerRole> role, std::string name, RowSpec rows,
                                                       Rule rule, Consistency consistency, Schedule schedule) {
  const Plan plan{rule, consistency, schedule};
  co_return SparseTable<Element>(co_await role->declare_sparse(name, rows, std::is_integral_v<Element>, plan));
}

template class SparseTable<float>;
template class SparseTable<std::int32_t>;
template awaitable<SparseTable<float>> Worker::declare_sparse(std::shared_ptr<WorkerRole>, std::string, RowSpec, Rule,
                                                              Consistency, Schedule);
template awaitable<SparseTable<std::int32_t>> Worker::declare_sparse(std::shared_ptr<WorkerRole>, std::string, RowSpec,
                                                                     Rule, Consistency, Schedule);

}  // namespace paceline

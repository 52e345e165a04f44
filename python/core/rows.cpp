#include "python/core/rows.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "python/core/conversions.hpp"
#include "runtime/client/sparse_state.hpp"
#include "runtime/client/worker_role.hpp"

namespace paceline::python {
namespace {

namespace nb = nanobind;

template <class Value>
using Flat = nb::ndarray<Value, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <class Value>
std::span<Value> span_of(const Flat<Value>& array) {
  return {array.data(), array.size()};
}

template <class Value>
std::vector<Value> copy_of(const Flat<const Value>& array) {
  return {array.data(), array.data() + array.size()};
}

awaitable<SparseState> export_rows(WorkerRows& table) {
  table.role().require_usable();
  co_return co_await fetch_state(table);
}

awaitable<void> import_rows(WorkerRows& table, const SparseState& state) {
  table.role().require_usable();
  co_await require_fit(table, state);
  co_await store_state(table, state);
}

nb::tuple exported(const RowsHandle& self) {
  SparseState state = self.host->wait([&] { return export_rows(self.rows()); });
  const nb::dict slots;
  for (auto& [name, values] : state.slots) slots[name.c_str()] = array_of(std::move(values));
  const bool holds_integers = self.rows().format().shape.holds_integers;
  return nb::make_tuple(array_of(std::move(state.keys)),
                        holds_integers ? array_of(std::move(state.integers)) : array_of(std::move(state.floats)), slots,
                        array_of(std::move(state.steps)));
}

void restore(const RowsHandle& self, const Flat<const RowKey>& keys, const Flat<const float>& values,
             const std::map<std::string, Flat<const float>>& slots, const Flat<const std::uint32_t>& steps) {
  SparseState state{.width = self.rows().format().shape.width,
                    .keys = copy_of(keys),
                    .floats = copy_of(values),
                    .steps = copy_of(steps),
                    .samples = self.rows().samples()};
  for (const auto& [name, slot] : slots) state.slots[name] = copy_of(slot);
  self.host->wait([&] { return import_rows(self.rows(), state); });
}

nb::object initial_rows(nb::handle rows, const Flat<const RowKey>& keys) {
  const RowSpec spec = row_spec_of(rows);
  const RowFormat format(TableSpec{.rows = RowShape{.width = spec.width, .initial = spec.initial}});
  std::vector<float> values(keys.size() * spec.width);
  for (std::size_t at = 0; at < keys.size(); ++at) format.write_initial_row(keys(at), &values[at * spec.width]);
  return array_of(std::move(values));
}

}  // namespace

void bind_rows(nb::module_& module) {
  module.def("initial_rows", initial_rows);
  nb::class_<ClockResult>(module, "ClockResult")
      .def_ro("staleness", &ClockResult::staleness)
      .def_ro("rows_cached", &ClockResult::rows_cached)
      .def_ro("rows_fetched", &ClockResult::rows_fetched)
      .def_ro("messages", &ClockResult::messages)
      .def_ro("bytes_pushed", &ClockResult::bytes_pushed)
      .def_ro("rows_refused", &ClockResult::rows_refused)
      .def_ro("_cut_due", &ClockResult::cut_due);

  using Self = const RowsHandle&;
  using Keys = const Flat<const RowKey>&;
  nb::class_<RowsHandle>(module, "Rows")
      .def_prop_ro("clocks", [](Self self) { return self.rows().clock().value; })
      .def_prop_ro("stored", [](Self self) { return self.rows().rows_stored(); })
      .def_prop_ro("samples", [](Self self) { return self.rows().samples(); })
      .def(
          "read",
          [](Self self, Keys keys, const Flat<std::uint8_t>& rows, std::optional<std::uint32_t> staleness) {
            self.host->wait(
                [&] { return self.rows().read(span_of(keys), std::as_writable_bytes(span_of(rows)), staleness); });
          },
          nb::arg(), nb::arg().noconvert(), nb::arg().none())
      .def("inc",
           [](Self self, Keys keys, const Flat<const std::uint8_t>& rows) {
             self.host->call([&] { self.rows().inc(span_of(keys), std::as_bytes(span_of(rows))); });
           })
      .def(
          "clock",
          [](Self self, std::uint64_t samples, float rate) {
            return self.host->wait([&] { return self.rows().end_clock(samples, rate); });
          },
          nb::arg(), nb::arg("rate") = 1.0F)
      .def("export", exported)
      .def("restore", restore);
}

}  // namespace paceline::python

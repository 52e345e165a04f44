#include "python/core/rows.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <boost/asio/post.hpp>

#include "python/core/conversions.hpp"

namespace paceline::python {
namespace {

namespace nb = nanobind;

template <class Value>
std::vector<Value> copy_of(const Flat<const Value>& array) {
  return {array.data(), array.data() + array.size()};
}

nb::tuple exported(const RowsHandle& self) {
  const auto& name = self.rows().spec().name;
  SparseState state;
  // Nobody pushes meanwhile, so after a failover another pin has the same rows.
  for (bool is_whole = false; !is_whole;) try {
      const auto pinned = self.host->wait([&] { return self.rows().role().pin({name}); });
      state = std::move(self.host->wait([&] { return pinned->snapshot({}); }).sparse_tables.at(name));
      is_whole = true;
    } catch (const PeerLost&) {  // NOLINT(bugprone-empty-catch)
    }
  const nb::dict slots;
  for (auto& [slot, values] : state.slots) slots[slot.c_str()] = array_of(std::move(values));
  const bool holds_integers = self.rows().format().shape.holds_integers;
  return nb::make_tuple(array_of(std::move(state.keys)),
                        holds_integers ? array_of(std::move(state.integers)) : array_of(std::move(state.floats)), slots,
                        array_of(std::move(state.steps)), array_of(std::move(state.ages)),
                        nb::make_tuple(array_of(std::move(state.counts.keys)), array_of(std::move(state.counts.pushes)),
                                       array_of(std::move(state.counts.ages))));
}

using Counts = std::tuple<Flat<const RowKey>, Flat<const std::uint32_t>, Flat<const std::uint64_t>>;

void restore(const RowsHandle& self, const Flat<const RowKey>& keys, const Flat<const float>& values,
             const std::map<std::string, Flat<const float>>& slots, const Flat<const std::uint32_t>& steps,
             const Flat<const std::uint64_t>& ages, const Counts& counts) {
  Snapshot snapshot;
  SparseState& state = snapshot.sparse_tables[self.rows().spec().name] = {.width = self.rows().format().shape.width,
                                                                          .keys = copy_of(keys),
                                                                          .floats = copy_of(values),
                                                                          .steps = copy_of(steps),
                                                                          .samples = self.rows().samples()};
  state.ages = copy_of(ages);
  state.counts = {copy_of(std::get<0>(counts)), copy_of(std::get<1>(counts)), copy_of(std::get<2>(counts))};
  for (const auto& [name, slot] : slots) state.slots[name] = copy_of(slot);
  WorkerRole& role = self.rows().role();
  const auto saved =
      self.host->wait([&] { return role.open_state([&] { return saved_state_of(std::move(snapshot)); }, true); });
  self.host->wait([&] { return role.install_rows(saved); });
}

// The program goes on meanwhile. Whatever keeps the table from it shows in the next call that matters.
void prefetch(const RowsHandle& self, const Flat<const RowKey>& keys, bool is_for_next_clock) {
  self.host->require_running();
  boost::asio::post(self.host->context(), [table = self.table, keys = copy_of(keys), is_for_next_clock] {
    try {
      (*table)->prefetch(keys, is_for_next_clock ? ForClock::next : ForClock::current);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    }
  });
}

// The pushes of several tables, which share a round trip.
class Pushes {
 public:
  using Push = std::tuple<RowsHandle, Flat<const RowKey>, Flat<const std::uint8_t>, float>;

  Pushes(const std::vector<Push>& pushes, std::uint64_t samples) {
    if (pushes.empty()) return;
    std::get<RowsHandle>(pushes.front()).host->call([&] {
      for (const auto& [table, keys, rows, rate] : pushes) try {
          table.rows().inc(span_of(keys), std::as_bytes(span_of(rows)));
          table.rows().begin_push(samples, rate);
          begun_.push_back(table);
        } catch (const Error& error) {
          if (!failure_) failure_ = error;
        }
    });
  }

  void finish() {
    if (!begun_.empty()) begun_.front().host->wait([this] { return finish_each(); });
    begun_.clear();
    if (const auto error = std::exchange(failure_, std::nullopt)) throw Error(*error);
  }

 private:
  awaitable<void> finish_each() {
    for (const RowsHandle& table : begun_) try {
        co_await table.rows().finish_push();
      } catch (const Error& error) {
        if (!failure_ || error.kind() != Error::Kind::input) failure_ = error;
      }
  }

  std::vector<RowsHandle> begun_;
  std::optional<Error> failure_;
};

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
      .def_ro("rows_prefetched", &ClockResult::rows_prefetched)
      .def_ro("messages", &ClockResult::messages)
      .def_ro("bytes_pushed", &ClockResult::bytes_pushed)
      .def_ro("rows_refused", &ClockResult::rows_refused)
      .def_ro("_cut_due", &ClockResult::cut_due);

  nb::class_<Pushes>(module, "Pushes")
      .def(nb::init<const std::vector<Pushes::Push>&, std::uint64_t>())
      .def("finish", &Pushes::finish);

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
      .def("prefetch", prefetch)
      .def("clock",
           [](Self self, std::uint64_t samples) {
             return self.host->wait([&] { return self.rows().end_clock(samples); });
           })
      .def("export", exported)
      .def("restore", restore);
}

}  // namespace paceline::python

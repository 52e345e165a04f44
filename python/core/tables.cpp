#include "python/core/tables.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <boost/asio/post.hpp>
#include <paceline/checkpoint.hpp>

#include "python/core/conversions.hpp"
#include "python/core/rows.hpp"
#include "runtime/client/worker_role.hpp"

namespace paceline::python {
namespace {

namespace nb = nanobind;

using Floats = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Declaration = std::tuple<std::string, std::vector<std::size_t>, std::optional<Floats>, std::int32_t, bool>;
using Slots = std::map<std::string, std::map<std::string, Floats>>;
using States = std::map<std::uint32_t, nb::bytes>;

std::string text_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// The loop begins it while the program goes on, which saves each step a round trip between their threads.
class OpenStep {
 public:
  void begin(const Table& table, std::uint64_t samples) {
    noting_failure([&] { step_.emplace(table.begin(samples)); });
    has_begun_ = step_.has_value();
  }

  [[nodiscard]] bool has_begun() const { return has_begun_; }

  void mark(std::size_t tensor, bool is_used) {
    if (step_) is_used ? step_->ready(tensor) : step_->unused(tensor);
  }

  /// Loop's thread only.
  void noting_failure(const auto& action) {
    try {
      action();
    } catch (const Error& error) {
      if (!failure_) failure_ = error;
    }
  }

  awaitable<StepResult> finish() {
    if (failure_) throw Error(*failure_);
    if (!step_) throw input_error("no step is under way");
    co_return co_await step_->finish();
  }

 private:
  std::optional<Step> step_;
  std::optional<Error> failure_;
  std::atomic<bool> has_begun_ = false;
};

struct TableHandle {
  // A view holds this handle, and so the memory.
  [[nodiscard]] nb::ndarray<nb::array_api, float> view(std::span<const float> values) const {
    return {const_cast<float*>(values.data()),
            {values.size()},
            nb::find(*this),
            {},
            nb::dtype<float>(),
            gpu ? nb::device::cuda::value : nb::device::cpu::value,
            gpu ? gpu->index : 0};
  }

  [[nodiscard]] OpenStep& open_step() const {
    host->require_running();
    if (!step) throw input_error("no step is under way");
    return *step;
  }

  // On a GPU a mark records an event, which must not fall behind later work.
  void begin(std::uint64_t samples) {
    host->require_running();
    step = of_this_process<OpenStep>();
    const auto start = [step = step, table = table, samples] { step->begin(*table, samples); };
    gpu ? host->call(start) : boost::asio::post(host->context(), start);
  }

  void mark(std::size_t tensor, bool is_used) const {
    if (open_step().has_begun()) return step->mark(tensor, is_used);
    boost::asio::post(host->context(),
                      [step = step, tensor, is_used] { step->noting_failure([&] { step->mark(tensor, is_used); }); });
  }

  std::shared_ptr<Host> host;
  std::shared_ptr<Table> table;
  std::optional<Gpu> gpu;
  std::string name;
  std::shared_ptr<OpenStep> step;
};

awaitable<void> loading_cut(std::shared_ptr<WorkerRole> role, std::string state, const Snapshot* snapshot) {
  co_await role->cut(std::move(state), nullptr, snapshot);
}

struct WorkerHandle {
  TableHandle dense(const std::string& name, const std::vector<Declaration>& declarations, nb::handle settings,
                    std::optional<std::pair<int, std::uintptr_t>> place) {
    const Plan plan = plan_of(settings);
    std::vector<TensorSpec> tensors;
    TableState blank;
    for (const auto& [tensor, shape, initial, depth, is_exact] : declarations) {
      tensors.push_back({tensor, shape,
                         initial ? std::span(initial->data(), initial->size()) : std::span<const float>(), depth,
                         is_exact});
      blank.tensors[tensor].shape = shape;
    }
    std::optional<Gpu> gpu;
    if (place) gpu = Gpu{place->first, reinterpret_cast<void*>(place->second)};  // NOLINT(performance-no-int-to-ptr)
    Table table =
        host->wait([&] { return worker->dense(name, tensors, plan.rule, plan.consistency, plan.schedule, gpu); });
    shapes.tables[name] = std::move(blank);
    return {host, of_this_process<Table>(std::move(table)), gpu, name};
  }

  [[nodiscard]] RowsHandle sparse(const std::string& name, nb::handle rows, nb::handle settings) const {
    const auto declaring = [&, spec = row_spec_of(rows), integers = nb::cast<bool>(rows.attr("holds_integers")),
                            plan = plan_of(settings)] {
      return WorkerRole::of(*worker)->declare_sparse(name, spec, integers, plan);
    };
    return {host, of_this_process<std::shared_ptr<WorkerRows>>(host->wait(declaring))};
  }

  Snapshot snapshot(const nb::bytes& state) const {
    return host->wait([&, text = text_of(state)] { return worker->snapshot(text); });
  }

  States load_all(const Snapshot& snapshot, const nb::bytes& state) const {
    host->call([&] { WorkerRole::of(*worker)->require_sparse_tables(snapshot); });
    host->wait([&, text = text_of(state)] { return loading_cut(WorkerRole::of(*worker), text, &snapshot); });
    return states();
  }

  // Of those who were at the last cut. One who entered there has brought nothing.
  [[nodiscard]] States states() const {
    States states;
    const auto& role = WorkerRole::of(*worker);
    for (const Rank rank : role->view().members) {
      const std::string& state = role->states().at(rank.value);
      states.emplace(rank.value, nb::bytes(state.data(), state.size()));
    }
    return states;
  }

  States cut(const nb::bytes& state) const {
    (void)host->wait([&, text = text_of(state)] { return worker->cut(text); });
    return states();
  }

  States replan(const TableHandle& table, nb::handle settings, const nb::bytes& state) const {
    host->wait([&, plan = plan_of(settings), text = text_of(state)] {
      return worker->replan(*table.table, plan.rule, plan.consistency, plan.schedule, text);
    });
    return states();
  }

  States load(const TableHandle& table, const std::map<std::string, Floats>& values, const Slots& slots,
              std::uint64_t samples, const nb::bytes& state) const {
    Snapshot snapshot = shapes;
    for (auto& [name, each] : snapshot.tables) {
      each.clock = table.table->clock();
      each.samples = samples;
      for (auto& [key, tensor] : each.tensors) {
        const auto found = name == table.name ? values.find(key) : values.end();
        if (found == values.end()) tensor.weights.resize(TensorShape{.shape = tensor.shape}.count());
        if (found != values.end()) {
          tensor.weights.assign(found->second.data(), found->second.data() + found->second.size());
        }
      }
    }
    for (const auto& [tensor, arrays] : slots) {
      auto& stored = snapshot.tables[table.name].tensors[tensor].slots;
      for (const auto& [slot, array] : arrays) stored[slot].assign(array.data(), array.data() + array.size());
    }
    host->wait([&, text = text_of(state)] { return loading_cut(WorkerRole::of(*worker), text, &snapshot); });
    return states();
  }

  std::shared_ptr<Host> host;
  std::shared_ptr<Worker> worker;
  Snapshot shapes;
};

void bind_worker(nb::module_& module) {
  using Self = const WorkerHandle&;
  nb::class_<WorkerHandle>(module, "Worker")
      .def_prop_ro("rank", [](Self self) { return self.worker->rank(); })
      .def_prop_ro("live_workers", [](Self self) { return WorkerRole::of(*self.worker)->live_workers(); })
      .def("members", [](Self self) { return self.host->call([&] { return self.worker->members(); }); })
      .def("lost", [](Self self) { return self.host->call([&] { return WorkerRole::of(*self.worker)->lost(); }); })
      .def("set_blocked",
           [](Self self, bool is_blocked) {
             self.host->call([&] { WorkerRole::of(*self.worker)->set_blocked(is_blocked); });
           })
      .def("call_cut", [](Self self) { self.host->call([&] { self.worker->call_cut(); }); })
      .def("record_value",
           [](Self self, const std::string& name, double value, std::uint64_t samples) {
             self.host->call([&] { self.worker->record(name, value, samples); });
           })
      .def("record_text", [](Self self, const std::string& name,
                             const std::string& text) { self.host->call([&] { self.worker->record(name, text); }); })
      .def("mark", [](Self self, const std::string& text) { self.host->call([&] { self.worker->mark(text); }); })
      .def("refuse",
           [](Self self, const std::string& cause) {
             self.host->call([&] { self.worker->abort(cause, Error::Kind::input); });
             self.host->wait([&] { return self.worker->ended(); });
           })
      .def("dense", &WorkerHandle::dense, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("sparse", &WorkerHandle::sparse)
      .def("snapshot", &WorkerHandle::snapshot)
      .def("load_all", &WorkerHandle::load_all)
      .def("states", &WorkerHandle::states)
      .def("cut", &WorkerHandle::cut)
      .def("replan", &WorkerHandle::replan)
      .def("load", &WorkerHandle::load)
      .def("leave", [](Self self) { self.host->wait([&] { return self.worker->leave(); }); });
}

void bind_table(nb::module_& module) {
  nb::class_<StepResult>(module, "StepResult")
      .def_ro("staleness", &StepResult::staleness)
      .def_ro("bytes_pushed", &StepResult::bytes_pushed)
      .def_ro("chunks_refused", &StepResult::chunks_refused)
      .def_ro("chunks_dropped", &StepResult::chunks_dropped)
      .def_ro("looked_ahead", &StepResult::looked_ahead)
      .def_ro("incomplete", &StepResult::incomplete)
      .def_ro("_cut_due", &StepResult::cut_due);

  using Self = TableHandle&;
  using Count = std::uint64_t;
  nb::class_<TableHandle>(module, "Table")
      .def("weights", [](Self self, std::size_t tensor) { return self.view(self.table->weights(tensor)); })
      .def("gradient", [](Self self, std::size_t tensor) { return self.view(self.table->gradient(tensor)); })
      .def_prop_ro("clock", [](Self self) { return self.table->clock(); })
      .def_prop_ro("samples", [](Self self) { return self.table->samples(); })
      .def("skip_look_ahead", [](Self self, bool skips) { self.table->skip_look_ahead(skips); })
      .def("begin", &TableHandle::begin)
      .def("ready", [](Self self, std::size_t tensor) { self.mark(tensor, true); })
      .def("unused", [](Self self, std::size_t tensor) { self.mark(tensor, false); })
      .def("finish", [](Self self) { return self.host->wait([&] { return self.open_step().finish(); }); })
      .def("push_pull",
           [](Self self, Count samples) { return self.host->wait([&] { return self.table->push_pull(samples); }); })
      .def("push", [](Self self, Count samples) { return self.host->wait([&] { return self.table->push(samples); }); })
      .def("pull", [](Self self) { return self.host->wait([&] { return self.table->pull(); }); })
      .def("pull_stored", [](Self self) { return self.host->wait([&] { return self.table->pull_stored(); }); });
}

void bind_snapshot(nb::module_& module) {
  using OthersRun = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<Snapshot>(module, "Snapshot")
      .def_static(
          "read", [](const std::string& file) { return read_checkpoint(file); }, OthersRun())
      .def(
          "write", [](const Snapshot& self, const std::string& file) { write_checkpoint(file, self); }, OthersRun())
      .def("table_names",
           [](const Snapshot& self) {
             std::vector<std::string> names;
             names.reserve(self.tables.size() + self.sparse_tables.size());
             for (const auto& [name, table] : self.tables) names.push_back(name);
             for (const auto& [name, table] : self.sparse_tables) names.push_back(name);
             return names;
           })
      .def("take_slots", [](Snapshot& self, const std::string& table) {
        std::map<std::string, std::map<std::string, nb::object>> slots;
        for (auto& [name, tensor] : self.tables.at(table).tensors) {
          for (auto& [slot, values] : tensor.slots) slots[name][slot] = array_of(std::move(values));
        }
        return slots;
      });
}

}  // namespace

nb::object join_job(const std::shared_ptr<Host>& host, nb::handle role) {
  Worker worker = host->wait([options = host->heard(options_of(role))] { return Worker::join(options); });
  host->adopt(WorkerRole::of(worker));
  return nb::cast(WorkerHandle{host, of_this_process<Worker>(std::move(worker))});
}

void bind_tables(nb::module_& module) {
  bind_worker(module);
  bind_table(module);
  bind_snapshot(module);
}

}  // namespace paceline::python

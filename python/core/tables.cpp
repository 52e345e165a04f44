#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <boost/asio/post.hpp>

#include "python/core/bindings.hpp"
#include "python/core/conversions.hpp"
#include "python/core/rows.hpp"

namespace paceline::python {
namespace {

namespace nb = nanobind;

using Floats = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
// The fields of a TensorSpec.
using Declaration = std::tuple<std::string, std::vector<std::size_t>, std::optional<Floats>, std::int32_t, bool, Halves,
                               bool, std::vector<std::size_t>>;
using Slots = std::map<std::string, std::map<std::string, Floats>>;
using Purpose = WorkerRole::Purpose;
using Path = std::filesystem::path;

// The end of a small model's step is this near. A thread that slept through it would come back late, and often on
// another core, whose cache has nothing of the model.
constexpr std::chrono::milliseconds step_spin{2};

std::string text_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
nb::bytes bytes_of(const std::string& text) { return nb::bytes(text.data(), text.size()); }

// The loop begins it while the program goes on, which saves each step a round trip between their threads.
class OpenStep {
 public:
  void begin(const Table& table, std::uint64_t samples, std::optional<std::uint32_t> fragment) {
    noting_failure([&] { step_.emplace(fragment ? table.begin_fragment(*fragment, samples) : table.begin(samples)); });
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
    is_of_a_fragment = false;
    if (failure_) throw Error(*failure_);
    if (!step_) throw input_error("no step is under way");
    co_return co_await step_->finish();
  }

  std::atomic<bool> is_of_a_fragment = false;  ///< Until it is finished. The program goes on meanwhile.

 private:
  std::optional<Step> step_;
  std::optional<Error> failure_;
  std::atomic<bool> has_begun_ = false;
};

struct TableHandle {
  // A view holds this handle, and so the memory.
  [[nodiscard]] nb::ndarray<nb::array_api, float> view(std::span<const float> values, bool on_host = false) const {
    const int index = gpu && !on_host ? gpu->index : -1;
    return {const_cast<float*>(values.data()),
            {values.size()},
            nb::find(*this),
            {},
            nb::dtype<float>(),
            index >= 0 ? nb::device::cuda::value : nb::device::cpu::value,
            std::max(index, 0)};
  }

  [[nodiscard]] OpenStep& open_step() const {
    host->require_running();
    if (!step) throw input_error("no step is under way");
    return *step;
  }

  // On a GPU a mark records an event, which must not fall behind later work.
  void begin(std::uint64_t samples, std::optional<std::uint32_t> fragment) {
    host->require_running();
    if (step && step->is_of_a_fragment) throw input_error("a fragment of this table is under way; finish that first");
    step = of_this_process<OpenStep>();
    step->is_of_a_fragment = fragment.has_value();
    const auto start = [step = step, table = table, samples, fragment] { step->begin(*table, samples, fragment); };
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
  Snapshot outline;
  std::shared_ptr<OpenStep> step;
};

struct PinHandle {
  [[nodiscard]] PinnedTables& unread() const {
    if (!tables) throw input_error("this pin has been read");
    return **tables;
  }

  // It can be read once, and the owners then let go.
  auto read(const auto& how) {
    PinnedTables& all = unread();
    const auto taken = std::exchange(tables, nullptr);
    return host->wait([&] { return how(all); });
  }

  std::shared_ptr<Host> host;
  std::shared_ptr<std::shared_ptr<PinnedTables>> tables;
};

struct WorkerHandle {
  TableHandle dense(const std::string& name, const std::vector<Declaration>& declarations, nb::handle settings,
                    std::optional<std::pair<int, std::uintptr_t>> place) const {
    const Plan plan = plan_of(settings);
    std::vector<TensorSpec> tensors;
    TableState blank;
    for (const auto& [tensor, shape, initial, depth, is_exact, halves, is_read_on_host, strides] : declarations) {
      tensors.push_back({tensor, shape,
                         initial ? std::span(initial->data(), initial->size()) : std::span<const float>(), depth,
                         is_exact, halves, is_read_on_host, strides});
      blank.tensors[tensor].shape = shape;
    }
    std::optional<Gpu> gpu;
    if (place) gpu = Gpu{place->first, reinterpret_cast<void*>(place->second)};  // NOLINT(performance-no-int-to-ptr)
    Table table =
        host->wait([&] { return worker->dense(name, tensors, plan.rule, plan.consistency, plan.schedule, gpu); });
    return {host, of_this_process<Table>(std::move(table)), gpu, {.tables = {{name, blank}}}};
  }

  [[nodiscard]] RowsHandle sparse(const std::string& name, nb::handle rows, nb::handle settings) const {
    const auto declaring = [&, spec = row_spec_of(rows), integers = nb::cast<bool>(rows.attr("holds_integers")),
                            plan = plan_of(settings)] { return role().declare_sparse(name, spec, integers, plan); };
    return {host, of_this_process<std::shared_ptr<WorkerRows>>(host->wait(declaring))};
  }

  void cut(const nb::bytes& state, Purpose& purpose) const {
    host->wait([&, text = text_of(state)] { return role().cut(text, purpose); });
  }

  [[nodiscard]] PinHandle pin(const std::optional<nb::bytes>& state, const std::vector<std::string>& tables) const {
    Purpose purpose{.pins = tables};
    state ? cut(*state, purpose) : (void)(purpose.pinned = host->wait([&] { return role().pin(tables); }));
    return {host, of_this_process<std::shared_ptr<PinnedTables>>(purpose.pinned)};
  }

  [[nodiscard]] auto slots(const TableHandle& table, const nb::bytes& state) const {
    const std::string& name = table.outline.tables.begin()->first;
    Purpose purpose{.pins = std::vector{name}, .snapshot = Snapshot()};
    cut(state, purpose);
    Snapshot snapshot = std::move(purpose.snapshot).value_or(Snapshot());
    std::map<std::string, std::map<std::string, nb::object>> slots;
    for (auto& [key, tensor] : snapshot.tables[name].tensors) {
      for (auto& [slot, values] : tensor.slots) slots[key][slot] = array_of(std::move(values));
    }
    return slots;
  }

  [[nodiscard]] SavedState open(const std::function<SavedState()>& opener, bool may_lack_tables) const {
    return host->wait([&] { return role().open_state(opener, may_lack_tables); });
  }

  [[nodiscard]] SavedState weights(const TableHandle& table, const std::map<std::string, Floats>& values,
                                   const Slots& slots, std::uint64_t samples) const {
    const auto copy = [](const Floats& array) { return std::vector(array.data(), array.data() + array.size()); };
    Snapshot snapshot = table.outline;
    TableState& state = snapshot.tables.begin()->second;
    state.clock = table.table->clock();
    state.samples = samples;
    for (auto& [name, tensor] : state.tensors) {
      tensor.weights = values.contains(name) ? copy(values.at(name))
                                             : std::vector<float>(TensorShape{.shape = tensor.shape}.count());
    }
    for (const auto& [tensor, arrays] : slots) {
      for (const auto& [slot, array] : arrays) state.tensors[tensor].slots[slot] = copy(array);
    }
    return open([&] { return saved_state_of(std::move(snapshot)); }, true);
  }

  [[nodiscard]] nb::bytes reduce(const nb::callable& function) const {
    const Reply reply = host->wait([&] { return role().collectives().ask_for_reduction(); });
    if (reply.is_final) return bytes_of(reply.texts[0]);
    const nb::dict states;
    for (const Rank rank : role().view().members) states[nb::int_(rank.value)] = bytes_of(reply.texts.at(rank.value));
    const auto result = nb::cast<nb::bytes>(function(states));
    host->call([&, text = text_of(result)] { role().group().give_reduction(text); });
    return result;
  }

  [[nodiscard]] WorkerRole& role() const { return *WorkerRole::of(*worker); }

  std::shared_ptr<Host> host;
  std::shared_ptr<Worker> worker;
};

void bind_worker(nb::module_& module) {
  using Self = const WorkerHandle&;
  nb::class_<WorkerHandle>(module, "Worker")
      .def_prop_ro("rank", [](Self self) { return self.worker->rank(); })
      .def_prop_ro("live_workers", [](Self self) { return self.role().group().live_workers(); })
      .def("members", [](Self self) { return self.host->call([&] { return self.worker->members(); }); })
      .def("asked_to_stop", [](Self self) { return self.host->call([&] { return self.worker->asked_to_stop(); }); })
      .def("lost", [](Self self) { return self.host->call([&] { return self.worker->lost(); }); })
      .def("set_samples", [](Self self, std::uint64_t samples) { self.role().progress().set_samples(samples); })
      .def("set_blocked",
           [](Self self, bool is_blocked) { self.host->call([&] { self.role().set_blocked(is_blocked); }); })
      .def("reduce_on_host", [](Self self) { self.host->call([&] { self.role().reduce_on_host(); }); })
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
      .def(
          "cut",
          [](Self self, const nb::bytes& state, const SavedState* load) {
            Purpose purpose{.load = load};
            self.cut(state, purpose);
          },
          nb::arg(), nb::arg("load").none() = nb::none())
      .def("replan",
           [](Self self, const TableHandle& table, nb::handle settings, const nb::bytes& state) {
             self.host->wait([&, plan = plan_of(settings), text = text_of(state)] {
               return self.worker->replan(*table.table, plan.rule, plan.consistency, plan.schedule, text);
             });
           })
      .def("pin", &WorkerHandle::pin, nb::arg().none(), nb::arg())
      .def("slots", &WorkerHandle::slots)
      .def("weights", &WorkerHandle::weights)
      .def("open", [](Self self, const Path& path) { return self.open([&] { return open_checkpoint(path); }, false); })
      .def("open_rows",
           [](Self self, const Path& path, std::uint64_t offset, std::uint64_t bytes) {
             return self.open([&] { return open_checkpoint(path, offset, bytes); }, true);
           })
      .def("install_rows",
           [](Self self, const SavedState& saved) { self.host->wait([&] { return self.role().install_rows(saved); }); })
      .def("reduce", &WorkerHandle::reduce)
      .def("send",
           [](Self self, const std::set<std::uint32_t>& ranks,
              const nb::ndarray<const std::uint8_t, nb::c_contig, nb::device::cpu>& bytes) {
             self.host->wait([&] {
               return self.role().collectives().send(ranks,
                                                     {reinterpret_cast<const char*>(bytes.data()), bytes.size()});
             });
           })
      .def("receive",
           [](Self self, std::uint32_t rank) {
             const auto text = self.host->wait([&] { return self.worker->receive(rank); });
             return text ? nb::object(bytes_of(*text)) : nb::none();
           })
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

  nb::enum_<Halves>(module, "Halves")
      .value("NONE", Halves::none)
      .value("BF16", Halves::bf16)
      .value("FP16", Halves::fp16);

  using Self = TableHandle&;
  using Count = std::uint64_t;
  nb::class_<TableHandle>(module, "Table")
      .def("weights", [](Self self, std::size_t tensor) { return self.view(self.table->weights(tensor)); })
      .def("gradient", [](Self self, std::size_t tensor) { return self.view(self.table->gradient(tensor)); })
      .def("weights_on_host",
           [](Self self, std::size_t tensor) { return self.view(self.table->weights_on_host(tensor), true); })
      .def("set_push_order",
           [](Self self, const std::vector<std::size_t>& tensors) {
             self.host->call([&] { self.table->set_push_order(tensors); });
           })
      .def_prop_ro("clock", [](Self self) { return self.table->clock(); })
      .def_prop_ro("samples", [](Self self) { return self.table->samples(); })
      .def("skip_look_ahead", [](Self self, bool skips) { self.table->skip_look_ahead(skips); })
      .def("fragment_of", [](Self self, std::size_t tensor) { return self.table->fragment_of(tensor); })
      .def("begin", &TableHandle::begin, nb::arg(), nb::arg("fragment").none() = nb::none())
      .def("ready", [](Self self, std::size_t tensor) { self.mark(tensor, true); })
      .def("unused", [](Self self, std::size_t tensor) { self.mark(tensor, false); })
      .def("finish", [](Self self) { return self.host->wait([&] { return self.open_step().finish(); }, step_spin); })
      .def("push_pull",
           [](Self self, Count samples) { return self.host->wait([&] { return self.table->push_pull(samples); }); })
      .def("push", [](Self self, Count samples) { return self.host->wait([&] { return self.table->push(samples); }); })
      .def("pull", [](Self self) { return self.host->wait([&] { return self.table->pull(); }); })
      .def("pull_stored", [](Self self) { return self.host->wait([&] { return self.table->pull_stored(); }); });
}

void bind_checkpoints(nb::module_& module) {
  using OthersRun = nb::call_guard<nb::gil_scoped_release>;
  module.def("find_checkpoint", &find_checkpoint);
  nb::class_<CheckpointDraft>(module, "Draft")
      .def(nb::init<const Path&, bool>(), OthersRun())
      .def_prop_ro("file", &CheckpointDraft::file)
      .def_static("revoke_all", &CheckpointDraft::revoke_all, OthersRun())
      .def("commit", &CheckpointDraft::commit, OthersRun())
      .def("discard", &CheckpointDraft::discard, OthersRun());
  nb::class_<SavedState>(module, "SavedState").def("table_names", [](const SavedState& self) {
    std::set<std::string> names;
    for (const auto& [name, table] : self.outline->tables) names.insert(name);
    for (const auto& [name, table] : self.outline->sparse_tables) names.insert(name);
    return names;
  });
  nb::class_<PinHandle>(module, "Pin")
      .def("save",
           [](PinHandle& self, const Path& path, bool sharded, bool incremental) {
             const SaveAs form = incremental ? SaveAs::chain : sharded ? SaveAs::folder : SaveAs::file;
             self.read([&](PinnedTables& all) { return all.save(path, form); });
           })
      .def("extend_chain",
           [](PinHandle& self, CheckpointDraft& draft, const Path& last, std::uint64_t offset, std::uint64_t bytes) {
             self.host->wait(
                 [&] { return self.unread().extend_chain(draft, [&] { return contents_of(last, offset, bytes); }); });
           })
      .def("write", [](PinHandle& self, const Path& file, const CheckpointDraft& whole) {
        self.read([&](PinnedTables& all) { return all.write(file, whole.beside()); });
      });
}

}  // namespace

nb::object join_job(const std::shared_ptr<Host>& host, nb::handle role) {
  Worker worker = host->join(options_of(role));
  return nb::cast(WorkerHandle{host, of_this_process<Worker>(std::move(worker))});
}

void bind_tables(nb::module_& module) {
  bind_worker(module);
  bind_table(module);
  bind_checkpoints(module);
}

}  // namespace paceline::python

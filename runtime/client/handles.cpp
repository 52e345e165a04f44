// The public handles. Their coroutines take the role by value, so that it outlives a handle that is dropped early.

#include <boost/asio/post.hpp>

#include "runtime/client/worker_role.hpp"
#include "runtime/client/worker_rows.hpp"

namespace paceline {
namespace {

using RolePointer = std::shared_ptr<WorkerRole>;
using TablePointer = std::shared_ptr<WorkerTable>;

// A destructor may run on any thread. This does nothing to a role that has left or failed.
void abandon(std::shared_ptr<Role> role, const char* deed) {
  auto& loop = role->loop();
  boost::asio::post(loop, [role = std::move(role), deed] { role->abort(running_error("{} {}", role->name(), deed)); });
}

template <class Result>
awaitable<Result> holding(std::shared_ptr<void> /*owner*/, awaitable<Result> work) {
  co_return co_await std::move(work);
}

awaitable<StepResult> run(const TablePointer& table, Operation operation, std::uint64_t samples) {
  return table->finish(table, operation, samples);
}

// A ring's members have the stored weights already.
awaitable<StepResult> read_stored(TablePointer table) {
  const auto operation = table->on_ring() ? Operation::pull : Operation::fetch;
  const StepResult result = co_await run(table, operation, 0);
  co_await table->show_weights();
  co_return result;
}

awaitable<std::vector<std::string>> plain_cut(RolePointer role, std::string state) {
  WorkerRole::Purpose purpose;
  co_await role->cut(std::move(state), purpose);
  co_return role->states();
}

awaitable<std::vector<std::string>> loading_cut(RolePointer role, std::function<SavedState()> open) {
  const SavedState saved = co_await role->open_state(std::move(open), false);
  WorkerRole::Purpose purpose{.load = &saved};
  co_await role->cut("", purpose);
  co_return saved.outline->workers;
}

awaitable<void> loading_cut(RolePointer role, Snapshot snapshot) {
  const std::function<SavedState()> open = [&] { return saved_state_of(std::move(snapshot)); };
  co_await loading_cut(role, open);
}

awaitable<Snapshot> copying_cut(RolePointer role, std::string state, Snapshot spare) {
  WorkerRole::Purpose purpose{.pins = std::vector<std::string>(), .snapshot = std::move(spare)};
  co_await role->cut(std::move(state), purpose);
  co_return std::move(purpose.snapshot).value_or(Snapshot());
}

awaitable<void> sending(RolePointer role, std::set<std::uint32_t> ranks, std::string bytes) {
  co_await role->collectives().send(std::move(ranks), bytes);
}

awaitable<std::string> reducing(RolePointer role,
                                std::function<std::string(const std::vector<std::string>&)> function) {
  const Reply reply = co_await role->collectives().ask_for_reduction();
  const std::string result = reply.is_final ? reply.texts[0] : function(reply.texts);
  if (!reply.is_final) role->group().give_reduction(result);
  co_return result;
}

template <class Element>
awaitable<std::vector<Element>> read_one(std::shared_ptr<WorkerRows> table, RowKey key,
                                         std::optional<std::uint32_t> staleness) {
  std::vector<Element> row(table->format().shape.width);
  co_await table->read(std::span(&key, 1), std::as_writable_bytes(std::span(row)), staleness);
  co_return row;
}

PinnedTables& unsaved(const std::shared_ptr<PinnedTables>& tables) {
  if (!tables) throw input_error("this pin has been saved; take another");
  return *tables;
}

awaitable<void> saving(std::shared_ptr<PinnedTables>& pinned, std::filesystem::path path, SaveAs form,
                       std::optional<std::vector<std::string>> texts) {
  PinnedTables& tables = unsaved(pinned);
  if (texts) tables.outline.workers = std::move(*texts);
  return holding(std::move(pinned), tables.save(std::move(path), form));
}

WorkerTable& unfinished(const TablePointer& table) {
  if (!table) throw input_error("this step is finished; begin another");
  return *table;
}

}  // namespace

const Snapshot& Pin::outline() const { return unsaved(tables_).outline; }

awaitable<void> Pin::save(std::filesystem::path path, bool sharded, std::optional<std::vector<std::string>> texts) {
  return saving(tables_, std::move(path), sharded ? SaveAs::folder : SaveAs::file, std::move(texts));
}

awaitable<void> Pin::save_incremental(std::filesystem::path folder, std::optional<std::vector<std::string>> texts) {
  return saving(tables_, std::move(folder), SaveAs::chain, std::move(texts));
}

Step::~Step() {
  if (table_) abandon(table_->role().shared_from_this(), "dropped a step without finishing it");
}

void Step::ready(std::size_t tensor) {
  WorkerTable& table = unfinished(table_);
  table.mark(table.place_of(tensor), WorkerTable::Mark::ready);
}

void Step::unused(std::size_t tensor) {
  WorkerTable& table = unfinished(table_);
  table.mark(table.place_of(tensor), WorkerTable::Mark::unused);
}

awaitable<StepResult> Step::finish() {
  WorkerTable& table = unfinished(table_);
  return table.finish(std::move(table_));
}

std::span<const float> Table::weights(std::size_t tensor) const {
  return table_->users_weights(table_->place_of(tensor));
}
std::span<float> Table::gradient(std::size_t tensor) const { return table_->users_gradient(table_->place_of(tensor)); }
std::span<const float> Table::weights_on_host(std::size_t tensor) const {
  return table_->weights_on_host(table_->place_of(tensor));
}
std::string Table::gpu_path() const { return table_->gpu_path(); }
std::uint64_t Table::clock() const { return table_->clock().value; }
std::uint64_t Table::samples() const { return table_->samples(); }

Step Table::begin(std::uint64_t samples, std::chrono::microseconds computed) const {
  table_->role().require_usable();
  table_->begin(Operation::push_pull, samples);
  table_->backdate(computed);
  return Step(table_);
}

Step Table::begin_fragment(std::uint32_t fragment, std::uint64_t samples) const {
  table_->role().require_usable();
  table_->begin_fragment(fragment, samples);
  return Step(table_);
}

std::uint32_t Table::fragment_of(std::size_t tensor) const {
  return table_->layout().tensor_fragments[table_->place_of(tensor)];
}

awaitable<StepResult> Table::push_pull(std::uint64_t samples) const {
  return run(table_, Operation::push_pull, samples);
}
awaitable<StepResult> Table::push(std::uint64_t samples) const { return run(table_, Operation::push, samples); }
awaitable<StepResult> Table::pull() const { return run(table_, Operation::pull, 0); }
awaitable<StepResult> Table::pull_stored() const { return read_stored(table_); }
void Table::skip_look_ahead(bool skips) const { table_->skip_look_ahead(skips); }
void Table::set_push_order(std::span<const std::size_t> tensors) const { table_->set_push_order(tensors); }

template <RowElement Element>
awaitable<std::vector<Element>> SparseTable<Element>::read_row(RowKey key,
                                                               std::optional<std::uint32_t> staleness) const {
  return read_one<Element>(table_, key, staleness);
}

template <RowElement Element>
awaitable<void> SparseTable<Element>::read_rows(std::span<const RowKey> keys, std::span<Element> rows,
                                                std::optional<std::uint32_t> staleness) const {
  return holding(table_, table_->read(keys, std::as_writable_bytes(rows), staleness));
}

template <RowElement Element>
void SparseTable<Element>::prefetch(std::span<const RowKey> keys, ForClock clock) const {
  table_->prefetch(keys, clock);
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
  return holding(table_, table_->end_clock(samples));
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

awaitable<Worker> Worker::join(Options options) {
  const Environment environment = co_await host_environment(options);
  co_return co_await WorkerRole::join(environment, options);
}

Worker::~Worker() {
  if (role_) abandon(std::move(role_), "ended without leaving its job; await leave() first");
}

std::uint32_t Worker::rank() const { return role_->options().rank; }
std::uint32_t Worker::workers() const { return role_->view().workers; }
std::uint32_t Worker::lost() const { return role_->group().lost(); }
Failovers Worker::failovers() const { return role_->failovers(); }
std::vector<std::string> Worker::states() const { return role_->states(); }
bool Worker::asked_to_stop() const { return role_->asked_to_stop(); }
void Worker::call_cut() { role_->call_cut(); }
awaitable<void> Worker::ended() const { return holding(role_, role_->end()); }

std::vector<std::uint32_t> Worker::members() const {
  std::vector<std::uint32_t> ranks;
  for (const Rank rank : role_->group().survivors()) ranks.push_back(rank.value);
  return ranks;
}

std::vector<Transport> Worker::transports() const {
  std::vector<Transport> result;
  for (const Peer* peer : role_->data_peers()) result.push_back(peer->link().info().transport);
  return result;
}

std::optional<bool> Worker::encrypted() const {
  std::optional<bool> result;
  for (const Peer* peer : role_->data_peers()) {
    const LinkInfo& link = peer->link().info();
    if (link.is_remote && !link.is_encrypted) return false;
    if (link.is_encrypted) result = true;
  }
  return result;
}

awaitable<Table> Worker::dense(std::string name, std::vector<TensorSpec> tensors, Rule rule, Consistency consistency,
                               Schedule schedule, std::optional<Gpu> gpu) {
  return holding(role_, role_->declare(std::move(name), std::move(tensors), {rule, consistency, schedule}, gpu));
}

awaitable<std::vector<std::string>> Worker::cut(std::string state) { return plain_cut(role_, std::move(state)); }
awaitable<Snapshot> Worker::snapshot(std::string state) { return snapshot(std::move(state), Snapshot()); }
awaitable<Snapshot> Worker::snapshot(std::string state, Snapshot&& spare) {
  return copying_cut(role_, std::move(state), std::move(spare));
}
awaitable<void> Worker::load(Snapshot snapshot) { return loading_cut(role_, std::move(snapshot)); }
awaitable<std::vector<std::string>> Worker::resume(std::filesystem::path path) {
  return loading_cut(role_, [path = std::move(path)] { return open_checkpoint(path); });
}
awaitable<Pin> Worker::pin(std::string state, std::vector<std::string> tables) {
  return pin_at_cut(role_, std::move(state), std::move(tables));
}
awaitable<Pin> Worker::pin_at_cut(RolePointer role, std::string state, std::vector<std::string> tables) {
  WorkerRole::Purpose purpose{.pins = std::move(tables)};
  co_await role->cut(std::move(state), purpose);
  co_return Pin(std::move(purpose.pinned));
}
awaitable<void> Worker::send(std::set<std::uint32_t> ranks, std::string bytes) {
  return sending(role_, std::move(ranks), std::move(bytes));
}
awaitable<std::optional<std::string>> Worker::receive(std::uint32_t rank) {
  return holding(role_, role_->collectives().receive(Rank{rank}));
}
awaitable<std::string> Worker::reduce(std::function<std::string(const std::vector<std::string>&)> function) {
  return reducing(role_, std::move(function));
}
awaitable<void> Worker::replan(const Table& table, Rule rule, Consistency consistency, Schedule schedule,
                               std::string state) {
  return holding(role_, role_->replan(table.table_, {rule, consistency, schedule}, std::move(state)));
}

void Worker::record(std::string_view name, double value, std::uint64_t samples) {
  role_->events().record(EventLog::Metric{role_->age(), name, value, samples});
}
void Worker::record(std::string_view name, std::string_view text) {
  role_->events().record(EventLog::Fact{role_->age(), name, text});
}
void Worker::mark(std::string_view text) { role_->events().record(EventLog::Mark{role_->age(), text}); }

awaitable<void> Worker::leave() { return holding(role_, role_->leave()); }
void Worker::abort(const std::string& cause, Error::Kind kind) { role_->abort(Error(cause, kind)); }

}  // namespace paceline

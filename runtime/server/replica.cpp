#include "runtime/server/replica.hpp"

#include "runtime/server/shard_rows.hpp"
#include "runtime/server/shard_table.hpp"

namespace paceline {
namespace {

// Of a new backup's copy. An update that follows so much waits for little.
constexpr std::size_t copy_bytes_in_flight = std::size_t{1} << 20;

bool goes_by_budget(const TableSpec& spec) { return spec.rows && spec.rows->shard_bytes == 0; }

}  // namespace

Replica::Replica(ShardContext& shard, std::uint32_t partition)
    : shard_(shard),
      role_(shard.role),
      partition_(partition),
      reader_([this](BackupReader::Entry& entry) { own_fault([this, &entry] { apply(entry); }); }),
      service_(role_, [this](std::uint32_t table) {
        return tables_.contains(table) ? std::vector{tables_[table]->partition()} : PartitionService::Copies();
      }) {}

bool Replica::has_workers() const { return std::ranges::any_of(workers_, std::identity()); }

std::uint64_t Replica::row_bytes() const {
  std::uint64_t bytes = 0;
  for (const auto& [index, table] : tables_) {
    if (goes_by_budget(specs_[index])) bytes += dynamic_cast<const RowStore&>(*table->partition()).bytes();
  }
  return bytes;
}

void Replica::add_to(EventLog::Traffic& traffic) const {
  for (const auto& [index, table] : tables_) {
    traffic.bytes_in += table->bytes_in();
    traffic.bytes_out += table->bytes_out();
  }
}

// For work that can run out of memory, which must not be blamed on the peer that asked for it.
void Replica::own_fault(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    const auto* ours = dynamic_cast<const Error*>(&error);
    role_.abort(Error(fmt::format("{} cannot set up a table: {}", role_.name(), error.what()),
                      ours != nullptr ? ours->kind() : Error::Kind::running));
  }
}

void Replica::begin(std::vector<TableSpec> specs, const View& view, PartitionRange range) {
  if (specs.size() != view.clocks.size() || !range.contains(partition_)) throw out_of_turn();
  specs_ = std::move(specs);
  view_ = view;
  range_ = range;
  tables_.clear();
  for (std::size_t index = 0; index < specs_.size(); ++index) take_up(index);
  for (auto& [index, table] : tables_) table->on_view(view);
}

void Replica::take_view(const View& view) {
  if (view.workers < view_.workers || view.clocks.size() != specs_.size() + (view.new_table ? 1 : 0))
    throw out_of_turn();
  // A worker's Rest may come after this view.
  for (auto& [index, table] : tables_) {
    table->captures().interrupt();
    table->drain(view);
  }
  view_ = view;
  is_loading_ = false;
  if (view.new_table) {
    specs_.push_back(*view.new_table);
    take_up(specs_.size() - 1);
  }
  for (const Replan& replan : view.replans) {
    if (replan.since == view.epoch) take_plan(replan);
  }
  if (view.task > Task::restore) service_.retired.clear();
  for (auto& [index, table] : tables_) table->on_view(view);
}

void Replica::take_up(std::size_t index) {
  const TableSpec& spec = specs_[index];
  if (spec.plan.consistency.on_ring) return;
  auto& table = tables_[index] =
      spec.rows ? make_shard_rows(role_, writer_, index, spec, shard_.row_budget)
                : std::make_unique<ShardTable>(role_, writer_, index, spec, partition_ - range_.first, range_.count);
  if (Peer* primary = reader_.peer()) table->expect_records(*primary);
  if (!is_primary_) return;
  table->on_view(view_);
  table->take_over();
}

// A table that moves to a ring stays here unused, since its lanes cannot be opened twice.
void Replica::take_plan(const Replan& replan) {
  specs_[replan.table].plan = replan.plan;
  if (!tables_.contains(replan.table)) return take_up(replan.table);
  const auto old = dynamic_cast<ShardTable&>(*tables_[replan.table]).take_plan(replan.plan);
  old->set_members(view_.workers, view_.members);
  old->retire(replan.plan);
  service_.retired[{replan.table, false}] = old;
}

ServedTable& Replica::table(std::size_t index) {
  const auto found = tables_.find(index);
  if (found == tables_.end()) throw out_of_turn();
  return *found->second;
}

Reply Replica::change(const Request& request) {
  const auto* restart = std::get_if<Restart>(&request);
  if (restart != nullptr && tables_.contains(restart->table)) {
    tables_[restart->table]->captures().interrupt();
    tables_[restart->table]->set_samples(restart->samples);
    is_loading_ = true;
  }
  return service_.change(request);
}

void Replica::follow(Peer& primary, std::uint32_t backup_since) {
  backup_since_ = backup_since;
  links_.push_back(primary.weak());
  reader_.open(primary);
}

void Replica::apply(BackupReader::Entry& entry) {
  if (const auto* update = std::get_if<BackupReader::Update>(&entry))
    return table(update->table).follow(update->payload.bytes());
  auto& body = std::get<Record::Body>(entry);
  if (auto* first = std::get_if<Record::Begin>(&body))
    return begin(std::move(first->tables), first->view, first->range);
  if (const auto* view = std::get_if<View>(&body)) return take_view(*view);
  if (const auto* restart = std::get_if<Restart>(&body)) return (void)change(*restart);
  if (auto* install = std::get_if<Install>(&body)) return (void)change(std::move(*install));
  const auto* copy = std::get_if<Record::ChunkCopy>(&body);
  table(copy != nullptr ? copy->table : std::get<Record::Rows>(body).table).follow(body);
  const auto* rows = std::get_if<Record::Rows>(&body);
  const RowBudget& budget = shard_.row_budget;
  if (rows == nullptr || !rows->is_copy || !goes_by_budget(specs_[rows->table]) || budget.limit_bytes == 0 ||
      budget.used_bytes <= budget.limit_bytes)
    return;
  role_.log(Severity::warning,
            fmt::format("{} has no room for a backup of table '{}'", role_.name(), specs_[rows->table].name));
  reader_.close();
}

// A backup that is not whole is promoted only if its partition holds nothing, and then it may be far behind.
void Replica::promote(PartitionRange range) {
  reader_.close();
  const View& view = shard_.view;
  if (view_.epoch == Epoch() || view_.epoch + 1 < view.epoch) begin(shard_.tables, view, range);
  if (view_.epoch < view.epoch) take_view(view);
  is_primary_ = true;
  backup_since_ = 0;
  for (auto& [index, table] : tables_) table->take_over();
  for (const Rank worker : view_.members) {
    if (shard_.gone.contains(worker) || removed_.contains(worker)) remove(worker);
  }
  for (const Caller& caller : std::exchange(greetings_, {})) caller.reply();
  report_again();
}

void Replica::lead(const Placement& placement) {
  const Placement::Copies& copies = placement.partitions.at(partition_);
  if (!is_primary_) own_fault([&] { promote(copies.range); });
  if (role_.ending() || std::exchange(backup_since_, copies.backup_since) == copies.backup_since) return;
  is_copying_ = false;
  backup_news_.reset();
  writer_.close();
  on_backup_progress();
  if (!copies.backup) return;
  role_.spawn(link_to_backup(shared_from_this(), {RoleKind::shard, *copies.backup, placement.shard_threads},
                             shard_.coordinator.dialable(placement.shards.at(*copies.backup))));
}

awaitable<void> Replica::link_to_backup(std::shared_ptr<Replica> self, Identity backup, std::string address) {
  Role& role = self->role_;
  const auto is_moot = [&self, since = self->backup_since_] { return self->backup_since_ != since; };
  Peer* peer = nullptr;
  try {
    peer = co_await role.reach(backup, address, role.options().transport, role.options().timeouts.silence, is_moot);
  } catch (const Error& error) {
    if (!role.ending() && !is_moot()) self->report_backup(error.what());
  }
  if (peer == nullptr) co_return;
  Hello hello = role.hello();
  hello.partition = peer->partition = self->partition_;
  hello.backup_since = self->backup_since_;
  peer->send(hello);
  self->links_.push_back(peer->weak());
  self->writer_.open(*peer);
  self->writer_.append(Record::Begin{self->specs_, self->view_, self->range_});
  self->own_fault([&] {
    for (auto& [index, table] : self->tables_) table->begin_copy();
  });
  if (role.ending()) co_return;
  self->is_copying_ = true;
  self->on_backup_progress();
}

// A copy has nothing of a retired partition, so it is not whole before that has gone.
void Replica::on_backup_progress() {
  for (auto& [index, table] : tables_) table->on_progress();
  if (!is_copying_) return;
  for (auto& [index, table] : tables_) {
    do {
      if (writer_.bytes_in_flight() >= copy_bytes_in_flight) return;
    } while (table->copy_more());
  }
  if (!service_.retired.empty()) return;
  is_copying_ = false;
  writer_.when_acknowledged([this] {
    if (writer_.peer() != nullptr && !backup_news_) report_backup("");
  });
}

void Replica::report_backup(std::string failure) {
  shard_.coordinator.send(backup_news_.emplace(partition_, backup_since_, std::move(failure)));
}

void Replica::report_again() {
  if (backup_news_) shard_.coordinator.send(*backup_news_);
  for (const auto& [worker, report] : reports_) shard_.coordinator.send(report);
}

void Replica::on_view(std::function<void()> on_seen) {
  if (view_.epoch < shard_.view.epoch) {
    writer_.append(shard_.view);
    own_fault([this] {
      take_view(shard_.view);
      // One that has left may not have been heard of yet.
      for (const Rank worker : view_.members) {
        if (removed_.contains(worker)) remove(worker);
      }
    });
  }
  if (role_.ending()) return;
  writer_.when_acknowledged(std::move(on_seen));
  on_backup_progress();
}

// From here on, nothing that the worker has sent or will send is read. Its peer, if it has one, goes when the link
// ends, and with it the worker's memory that was mapped here.
void Replica::remove(Rank worker) {
  removed_.insert(worker);
  reports_.erase(worker);
  unrelayed_.erase(worker);
  service_.unpin(worker);
  for (auto& [index, table] : tables_) {
    table->captures().give_up();
    if (is_primary_) table->on_departure(worker);
  }
  Peer* peer = worker.value < workers_.size() ? std::exchange(workers_[worker.value], nullptr) : nullptr;
  if (peer != nullptr) peer->dismiss();
}

void Replica::on_eviction(Rank worker) {
  Peer* peer = worker.value < workers_.size() ? workers_[worker.value] : nullptr;
  remove(worker);
  if (peer != nullptr) peer->link().fail(running_error("it was evicted"));
}

// On a link, what it sent before its Leave may still be on its way.
void Replica::on_departure(Rank worker) {
  if (worker.value >= workers_.size() || workers_[worker.value] == nullptr) remove(worker);
}

std::vector<Peer*>& Replica::slots_for_workers() {
  workers_.resize(shard_.view.workers);
  return workers_;
}

void Replica::on_worker_linked(Peer& worker) {
  const Rank rank{worker.rank()};
  std::erase_if(links_, [](const auto& link) { return link.expired(); });
  links_.push_back(worker.weak());
  if (reports_.contains(rank)) throw out_of_turn();
  for (auto [entry, end] = unrelayed_.equal_range(rank); entry != end; ++entry) worker.send(entry->second);
  unrelayed_.erase(rank);
}

void Replica::relay(const std::vector<Rank>& to, const Control& message) {
  const auto bytes = std::make_shared<const std::string>(encode(message));
  for (const Rank rank : to) {
    if (rank.value < workers_.size() && workers_[rank.value] != nullptr) {
      workers_[rank.value]->send(bytes);
    } else if (rank.value < view_.workers && !shard_.gone.contains(rank) && !removed_.contains(rank)) {
      unrelayed_.emplace(rank, bytes);
    }
  }
}

void Replica::on_message(Peer& peer, Control message) {
  if (auto* record = std::get_if<Record>(&message); record != nullptr && &peer == reader_.peer())
    return reader_.take(record->number, std::move(record->body));
  if (peer.kind() != RoleKind::worker) throw out_of_turn();
  const Rank worker{peer.rank()};
  const auto* call = std::get_if<Call>(&message);
  if (std::holds_alternative<Leave>(message)) return remove(worker);
  if (!is_primary_) {
    if (call == nullptr || !std::holds_alternative<Probe>(call->request)) throw out_of_turn();
    greetings_.emplace_back(peer, *call);
  } else if (const auto to = relayed_to(peer, message); !to.empty()) {
    relay(to, message);
  } else if (const auto* attach = std::get_if<Attach>(&message)) {
    own_fault([&, &attached = table(attach->table)] { attached.attach(peer, attach->weights); });
  } else if (const auto* rest = std::get_if<Rest>(&message)) {
    // The view that ends this cut may have come first, by the coordinator's link.
    if (rest->epoch != view_.epoch) return;
    for (auto& [index, table] : tables_) table->on_rest(worker);
  } else if (call != nullptr) {
    on_call(peer, *call);
  } else {
    throw out_of_turn();
  }
}

void Replica::on_call(Peer& worker, const Call& call) {
  const Caller caller(worker, call);
  if (is_outdated(call, view_.epoch)) return caller.reply();
  const auto* restart = std::get_if<Restart>(&call.request);
  const auto* install = std::get_if<Install>(&call.request);
  if (restart != nullptr || install != nullptr) {
    if (writer_.peer() != nullptr) restart != nullptr ? writer_.append(*restart) : writer_.append(*install);
    writer_.when_acknowledged([caller, reply = change(call.request)] { caller.reply(reply); });
  } else {
    service_.serve(caller, call.request);
  }
  for (auto& [index, table] : tables_) table->on_progress();
}

Reply Replica::read(Rank worker, Epoch epoch, const BackupRead& wanted) const {
  if (epoch != view_.epoch || !tables_.contains(wanted.table)) return {};
  const auto values = tables_.at(wanted.table)->read(worker, wanted);
  Reply reply;
  reply.texts.emplace_back(reinterpret_cast<const char*>(values.data()), values.size_bytes());
  return reply;
}

void Replica::on_table_message(Peer& peer, const Header& header, Lease lease) {
  const auto index = table_of_lane(header.lane);
  if (&peer == reader_.peer())
    return reader_.take(header.as<RecordNumber>().value, BackupReader::Update{index, std::move(lease)});
  if (&peer == writer_.peer()) {
    writer_.acknowledge(header.as<RecordNumber>().value);
    return on_backup_progress();
  }
  if (!is_primary_ || peer.kind() != RoleKind::worker) throw out_of_turn();
  table(index).on_request(Rank{peer.rank()}, header, std::move(lease));
}

// The coordinator then drops one end of the link, and until it has, the others wait.
void Replica::on_peer_lost(Peer& peer, const Error& error) {
  if (&peer == reader_.peer()) return reader_.close();
  if (&peer == writer_.peer()) return report_backup(error.what());
  const Rank worker{peer.rank()};
  if (shard_.gone.contains(worker)) return remove(worker);
  Eviction& report = reports_[worker] = {.rank = worker, .cause = error.what(), .partition = partition_};
  for (const Peer* other : workers_) {
    if (other != nullptr && other->is_silent(role_.options().timeouts.silence))
      report.also_silent.push_back(Rank{other->rank()});
  }
  std::exchange(workers_[worker.value], nullptr)->dismiss();
  if (!is_primary_) return;
  shard_.coordinator.send(report);
  service_.unpin(worker);
  for (auto& [index, table] : tables_) table->on_link_lost(worker);
}

ServedTable* Replica::readable(std::size_t index) const {
  const bool is_served = is_primary_ && range_ == view_.partitions && tables_.contains(index);
  return is_served && objection_to_subscribers(specs_[index]) == nullptr ? tables_.at(index).get() : nullptr;
}

bool Replica::has_trained() const {
  return std::ranges::any_of(tables_, [live = members()](const auto& table) {
    return std::ranges::any_of(table.second->captures().highest(live),
                               [](const auto& worker) { return worker.second > Clock(); });
  });
}

std::vector<Rank> Replica::members() const {
  std::vector<Rank> live = view_.members;
  std::erase_if(live, [this](Rank worker) { return removed_.contains(worker); });
  return live;
}

void Replica::close() {
  for (auto& [index, table] : tables_) table->captures().give_up();
  ++backup_since_;
  is_copying_ = false;
  for (std::uint32_t worker = 0; worker < workers_.size(); ++worker) {
    for (auto& [index, table] : tables_) {
      if (is_primary_) table->on_link_lost(Rank{worker});
    }
    service_.unpin(Rank{worker});
    if (Peer* peer = std::exchange(workers_[worker], nullptr)) peer->cut(running_error("its partition is dropped"));
  }
  reader_.close();
  writer_.close();
}

bool Replica::is_closed() const {
  return std::ranges::all_of(links_, [](const auto& link) { return link.expired(); });
}

}  // namespace paceline

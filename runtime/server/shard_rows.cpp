#include "runtime/server/shard_rows.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <deque>
#include <map>

#include "runtime/consistency/scheduler.hpp"
#include "runtime/wire/row_channel.hpp"

namespace paceline {
namespace {

constexpr std::size_t record_piece_bytes = std::size_t{1} << 20;

std::uint64_t bytes_for_thread(const TableSpec& spec, std::uint32_t threads) {
  const auto wanted = spec.rows.value_or(RowShape()).shard_bytes;
  return wanted == 0 ? 0 : std::max<std::uint64_t>(wanted / threads, 1);
}

// A worker may read at any moment of its clock, so the scheduler is never told of a read: only the worker's push shows
// that it reads no more at that clock.
class ShardRows final : public ServedTable {
 public:
  ShardRows(Role& role, BackupWriter& backup, std::size_t index, const TableSpec& spec, RowBudget& budget)
      : role_(role),
        backup_(backup),
        index_(index),
        name_(spec.name),
        store_(std::make_shared<RowStore>(spec, bytes_for_thread(spec, role.options().shard_threads), budget)),
        scheduler_(spec.plan.consistency, 0) {
    store_->is_unlimited = true;
  }

  void drain(const View& /*next*/) override {
    for (const auto& [rank, client] : clients_) require_idle(client);
  }

  [[nodiscard]] std::shared_ptr<Partition> partition() const override { return store_; }
  void set_samples(std::uint64_t samples) override { samples_ = samples; }
  void on_progress() override { settle(); }
  [[nodiscard]] Captures& captures() override { return captures_; }

  void on_view(const View& view) override {
    epoch_ = view.epoch;
    members_ = view.members;
    scheduler_.restart(view.members, view.clocks[index_], false);
    highest_clock_ = scheduler_.highest_clock();
    cut_due_ = false;
    std::erase_if(clients_, [](const auto& entry) { return entry.second.is_gone && entry.second.channel->is_idle(); });
  }

  void follow(const Record::Body& record) override {
    const auto& rows = std::get<Record::Rows>(record);
    const bool is_in_pieces = !rows.is_last || !changes_.records.empty() || !changes_.counts.empty();
    if (is_in_pieces) {
      changes_.records.insert(changes_.records.end(), rows.changes.records.begin(), rows.changes.records.end());
      changes_.counts.insert(changes_.counts.end(), rows.changes.counts.begin(), rows.changes.counts.end());
    }
    if (!rows.is_last) return;
    store_->put(is_in_pieces ? changes_ : rows.changes, rows.time);
    forget_changes();
    samples_ = rows.samples;
    cut_due_ = rows.cut_due;
    for (const auto& push : rows.pushes) {
      scheduler_.follow(push.worker, {push.next_clock});
      last_pushes_[push.worker] = push;
    }
  }
  void follow(std::span<const std::byte> /*update*/) override { throw out_of_turn(); }

  void take_over() override {
    forget_changes();
    store_->is_unlimited = false;
    scheduler_.take_over();
    highest_clock_ = scheduler_.highest_clock();
  }

  // A row that changes meanwhile is sent as it does, and so is a new one.
  void begin_copy() override {
    units_to_copy_ = store_->units();
    send_changes(members_);
  }

  bool copy_more() override {
    units_to_copy_ = std::min(units_to_copy_, store_->units());
    if (units_to_copy_ == 0) return false;
    Record::Rows rows{static_cast<std::uint32_t>(index_), {}, true, store_->time(), {}, samples_, cut_due_, true};
    const auto bytes = [&] {
      return std::span(rows.changes.records).size_bytes() + std::span(rows.changes.counts).size_bytes();
    };
    while (units_to_copy_ > 0 && bytes() < block_bytes) store_->append_unit(--units_to_copy_, rows.changes);
    backup_.append(std::move(rows));
    return true;
  }

  void attach(Peer& worker, RemoteSpan /*weights*/) override {
    const Rank rank{worker.rank()};
    if (clients_.contains(rank)) throw out_of_turn();
    auto channel =
        std::make_unique<RowChannel>(worker, lane_of_table(index_), format().window,
                                     [this, rank](float* buffer) { return answer(clients_.at(rank), buffer); });
    clients_[rank].channel = std::move(channel);
  }

  void on_request(Rank worker, const Header& header, Lease payload) override {
    const auto request = header.as<RowMessage>();
    const auto found = clients_.find(worker);
    if (found == clients_.end() || found->second.is_gone || request.epoch != epoch_ || !scheduler_.takes_part(worker) ||
        !is_in_turn(worker, found->second, request)) {
      throw out_of_turn();
    }
    Client& client = found->second;
    bytes_in_ += payload.bytes().size();
    if (request.kind == Kind::read) {
      require_records(payload, sizeof(RowKey), format().window.slot_bytes / format().row_bytes());
      client.reads.push_back({request, std::exchange(payload, {})});
    } else {
      client.request = request;
      take_push(worker, client, payload);
    }
    payload.drop();  // So that the credit rides on the answer.
    if (client.stage == Stage::held) return settle();
    client.channel->pump();
  }

  void on_rest(Rank worker) override {
    if (const auto found = clients_.find(worker); found != clients_.end()) require_idle(found->second);
    scheduler_.on_rest(worker);
    settle();
  }

  void on_link_lost(Rank worker) override {
    scheduler_.withdraw(worker);
    if (const auto found = clients_.find(worker); found != clients_.end()) {
      found->second.channel->close();
      found->second = {.channel = std::move(found->second.channel), .is_gone = true};
    }
  }

  void on_departure(Rank worker) override {
    std::erase(members_, worker);
    last_pushes_.erase(worker);
    on_link_lost(worker);
    on_rest(worker);
  }

 private:
  using Kind = RowMessage::Kind;
  // Of a push.
  enum class Stage : std::uint8_t { none, receiving, held, due };

  struct Read {
    RowMessage request;
    Lease keys;
  };

  struct Client {
    std::unique_ptr<RowChannel> channel;
    bool is_gone = false;
    RowMessage request;  // Of the last push.
    Stage stage = Stage::none;
    std::deque<Read> reads;  // No more than the window.
    RowPush push;
  };

  [[nodiscard]] const RowFormat& format() const { return store_->format(); }
  [[nodiscard]] static bool is_idle(const Client& client) {
    return client.stage == Stage::none && client.reads.empty();
  }
  static void require_idle(const Client& client) {
    if (!is_idle(client)) throw out_of_turn();
  }

  [[nodiscard]] bool is_repeat(Rank worker, const RowMessage& request) const {
    return request.kind == Kind::push && request.is_resent != 0 && request.clock + 1 == scheduler_.clock(worker);
  }

  // Reads may follow a push that is not applied yet. After a failover, those before one that is may come again.
  [[nodiscard]] bool is_in_turn(Rank worker, const Client& client, const RowMessage& request) const {
    const Clock clock = scheduler_.clock(worker);
    if (request.kind == Kind::push)
      return client.stage <= Stage::receiving && (request.clock == clock || is_repeat(worker, request));
    if (request.kind != Kind::read || client.stage == Stage::receiving) return false;
    if (client.stage != Stage::none) return request.clock == client.request.clock + 1;
    return request.clock == clock || (request.is_resent != 0 && request.clock + 1 == clock);
  }

  static void require_records(const Lease& payload, std::size_t record_bytes, std::size_t most) {
    if (payload.bytes().size() % record_bytes != 0 || payload.bytes().size() / record_bytes > most) {
      throw running_error("it sent a malformed batch of rows");
    }
  }

  // A push is gathered whole, so that none is half applied when its worker dies.
  void take_push(Rank worker, Client& client, const Lease& payload) {
    if (std::exchange(client.stage, Stage::receiving) == Stage::none) {
      client.push.records.clear();
      client.push.rows_refused = 0;
      client.push.rows_without_room = 0;
    }
    auto& records = client.push.records;
    const auto record_bytes = format().pushed_floats() * sizeof(float);
    const auto before = records.size();
    require_records(payload, record_bytes,
                    std::min(max_push_rows, max_push_bytes / record_bytes) - before / format().pushed_floats());
    records.resize(before + payload.bytes().size() / sizeof(float));
    std::ranges::copy(payload.bytes(), reinterpret_cast<std::byte*>(records.data() + before));
    if (client.request.is_last == 0) return;
    if (is_repeat(worker, client.request)) {
      client.push.rows_refused = last_pushes_[worker].rows_refused;
      client.push.rows_without_room = last_pushes_[worker].rows_without_room;
      client.stage = Stage::due;
      return;
    }
    client.push.samples = client.request.samples;
    client.push.rate = std::bit_cast<float>(client.request.rate_bits);
    if (!std::isfinite(client.push.rate) || client.push.rate < 0) throw out_of_turn();
    const bool needs_samples = format().takes_gradients && !records.empty();
    if (client.push.samples > max_push_samples || (needs_samples && client.push.samples == 0)) throw out_of_turn();
    client.stage = Stage::held;
    scheduler_.on_push(worker);
  }

  // Pushes wait for a save that they have outrun, which bounds its memory.
  void settle() {
    if (role_.ending()) return;
    try {
      for (std::optional<Ruling> ruling; !store_->has_backlog() && (ruling = scheduler_.take_ruling());)
        carry_out(ruling->pushes);
    } catch (const std::exception& error) {  // Out of memory, which is no worker's fault.
      return role_.abort(running_error("{} cannot update table '{}': {}", role_.name(), name_, error.what()));
    }
    for (auto& [rank, client] : clients_) {
      if (!is_idle(client)) client.channel->pump();
    }
  }

  void carry_out(std::span<const Rank> workers) {
    pushes_.clear();
    for (const Rank worker : workers) pushes_.push_back(&clients_.at(worker).push);
    const auto began = role_.span_start();
    const bool leads = std::exchange(highest_clock_, scheduler_.highest_clock()) != scheduler_.highest_clock();
    store_->changes = backup_.peer() != nullptr ? &changes_ : nullptr;
    store_->apply(pushes_, samples_, std::max<std::size_t>(members_.size(), 1), leads);
    store_->changes = nullptr;
    role_.record_span(began, index_, ChunkId{});
    for (const Rank worker : workers) {
      Client& client = clients_.at(worker);
      client.stage = Stage::due;
      samples_ += client.push.samples;
      cut_due_ |= client.request.cut != 0;
      last_pushes_[worker] = {worker, {}, client.push.rows_refused, client.push.rows_without_room};
      if (client.push.rows_refused == 0) continue;
      role_.events().record(EventLog::Refusal{role_.age(), index_, ChunkId{}, worker, client.request.clock});
      role_.log(
          Severity::warning,
          fmt::format("{} dropped {} rows of a push to table '{}' from worker {} at clock {}: the result would be "
                      "NaN or out of range",
                      role_.name(), client.push.rows_refused, name_, worker.value, client.request.clock.value));
    }
    send_changes(workers);
    captures_.after_update(0, workers);
  }

  // The backup gets rows and not pushes, so that it needs neither the rule nor the same room.
  void send_changes(std::span<const Rank> workers) {
    if (backup_.peer() == nullptr) return;
    const auto table = static_cast<std::uint32_t>(index_);
    const auto last_piece_of = [&]<class Value>(std::vector<Value> RowChanges::* array) {
      std::span<const Value> rest = changes_.*array;
      for (constexpr auto most = record_piece_bytes / sizeof(Value); rest.size() > most; rest = rest.subspan(most)) {
        Record::Rows piece{table, {}, false};
        (piece.changes.*array).assign(rest.begin(), rest.begin() + most);
        backup_.append(std::move(piece));
      }
      return std::vector(rest.begin(), rest.end());
    };
    Record::Rows last{table, {}, true, store_->time(), {}, samples_, cut_due_};
    last.changes.records = last_piece_of(&RowChanges::records);
    last.changes.counts = last_piece_of(&RowChanges::counts);
    for (const Rank worker : workers) {
      auto& push = last.pushes.emplace_back(last_pushes_[worker]);
      push.worker = worker;
      push.next_clock = scheduler_.clock(worker);
    }
    record_ = backup_.append(std::move(last));
    forget_changes();
  }

  // One large push must not keep its memory.
  void forget_changes() {
    changes_.records.clear();
    changes_.counts.clear();
    const auto bytes = changes_.records.capacity() * sizeof(float) + changes_.counts.capacity() * sizeof(std::uint64_t);
    if (bytes > 16 * record_piece_bytes) changes_ = {};
  }

  // Whatever a worker has seen, the backup has. Each worker has one push at a time, so that is soon so. Answers
  // keep the order of the requests.
  std::optional<RowChannel::Piece> answer(Client& client, float* buffer) {
    if (!backup_.has(record_)) return std::nullopt;
    const bool answers_read = !client.reads.empty() && (client.stage < Stage::held ||
                                                        client.reads.front().request.clock <= client.request.clock);
    RowChannel::Piece piece{{.kind = answers_read ? Kind::read : Kind::push,
                             .cut = cut_due_ ? std::uint8_t{1} : std::uint8_t{0},
                             .epoch = epoch_,
                             .clock = scheduler_.lowest_clock(),
                             .samples = samples_,
                             .rows_stored = static_cast<std::uint32_t>(store_->records().size())}};
    if (answers_read) {
      const auto& [request, keys] = client.reads.front();
      if (request.clock > scheduler_.lowest_clock() + request.most_lag) return std::nullopt;
      store_->read(keys.bytes(), buffer);
      piece.bytes = keys.bytes().size() / sizeof(RowKey) * format().row_bytes();
      client.reads.pop_front();
    } else if (client.stage != Stage::due) {
      return std::nullopt;
    } else {
      piece.message.rows_refused = client.push.rows_refused;
      piece.message.rows_without_room = client.push.rows_without_room;
      client.stage = Stage::none;
    }
    bytes_out_ += piece.bytes;
    return piece;
  }

  Role& role_;
  BackupWriter& backup_;
  std::size_t index_;
  std::string name_;
  std::shared_ptr<RowStore> store_;
  Scheduler scheduler_;
  Captures captures_{{1, [this](std::size_t /*chunk*/) -> const Scheduler& { return scheduler_; },
                      [](std::size_t /*chunk*/) { return std::span<const float>(); }}};
  std::map<Rank, Client> clients_;
  std::vector<RowPush*> pushes_;
  std::vector<Rank> members_;
  Epoch epoch_;
  Clock highest_clock_;  // As of the last update.
  std::uint64_t samples_ = 0;
  bool cut_due_ = false;

  std::map<Rank, Record::Rows::Push> last_pushes_;
  RowChanges changes_;        // On their way to the backup, or from the primary.
  std::uint64_t record_ = 0;  // The last.
  std::size_t units_to_copy_ = 0;
};

}  // namespace

std::uint64_t share_of_host(std::uint64_t host_bytes, std::span<const std::string> shards, std::size_t own) {
  const auto host_of = [](const std::string& address) { return Address::parse(address).host; };
  return host_bytes / 4 * 3 / static_cast<std::uint64_t>(std::ranges::count(shards, host_of(shards[own]), host_of));
}

std::unique_ptr<ServedTable> make_shard_rows(Role& role, BackupWriter& backup, std::size_t index, const TableSpec& spec,
                                             RowBudget& budget) {
  return std::make_unique<ShardRows>(role, backup, index, spec, budget);
}

}  // namespace paceline

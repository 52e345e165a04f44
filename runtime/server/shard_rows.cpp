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

std::uint64_t bytes_for_thread(const TableSpec& spec, std::uint32_t threads) {
  const auto wanted = spec.rows.value_or(RowShape()).shard_bytes;
  return wanted == 0 ? 0 : std::max<std::uint64_t>(wanted / threads, 1);
}

// A worker may read at any moment of its clock, so the scheduler is never told of a read: only the worker's push shows
// that it reads no more at that clock.
class ShardRows final : public ServedTable {
 public:
  ShardRows(Role& role, std::size_t index, const TableSpec& spec, RowBudget& budget)
      : role_(role),
        index_(index),
        name_(spec.name),
        store_(std::make_shared<RowStore>(spec, bytes_for_thread(spec, role.options().shard_threads), budget)),
        scheduler_(spec.plan.consistency, 0) {}

  void drain() override {
    for (const auto& [rank, client] : clients_) require_idle(client);
  }

  [[nodiscard]] std::shared_ptr<Partition> partition() const override { return store_; }
  void set_samples(std::uint64_t samples) override { samples_ = samples; }
  void on_export() override { settle(); }

  void on_view(const View& view) override {
    epoch_ = view.epoch;
    members_ = view.members;
    scheduler_.restart(view.members, view.clocks[index_], false);
    cut_due_ = false;
    std::erase_if(clients_, [](const auto& entry) { return entry.second.is_gone && entry.second.channel->is_idle(); });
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
    if (found == clients_.end() || request.epoch != epoch_ || !scheduler_.takes_part(worker) ||
        request.clock != scheduler_.clock(worker) || found->second.stage > Stage::receiving ||
        (request.kind != found->second.request.kind && !is_idle(found->second))) {
      throw out_of_turn();
    }
    Client& client = found->second;
    client.request = request;
    bytes_in_ += payload.bytes().size();
    if (request.kind == Kind::read) {
      require_records(payload, sizeof(RowKey), format().window.slot_bytes / format().row_bytes());
      client.reads.push_back(std::exchange(payload, {}));
    } else if (request.kind == Kind::push) {
      take_push(worker, client, payload);
    } else {
      throw out_of_turn();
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

  void on_departure(Rank worker) override {
    std::erase(members_, worker);
    if (const auto found = clients_.find(worker); found != clients_.end()) {
      found->second.channel->close();
      found->second = {.channel = std::move(found->second.channel), .is_gone = true};
    }
    on_rest(worker);
  }

 private:
  using Kind = RowMessage::Kind;
  // Of a push.
  enum class Stage : std::uint8_t { none, receiving, held, due };

  struct Client {
    std::unique_ptr<RowChannel> channel;
    bool is_gone = false;
    RowMessage request;  // The last.
    Stage stage = Stage::none;
    std::deque<Lease> reads;  // No more than the window.
    RowPush push;
  };

  [[nodiscard]] const RowFormat& format() const { return store_->format(); }
  [[nodiscard]] static bool is_idle(const Client& client) {
    return client.stage == Stage::none && client.reads.empty();
  }
  static void require_idle(const Client& client) {
    if (!is_idle(client)) throw out_of_turn();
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
    store_->apply(pushes_, samples_, std::max<std::size_t>(members_.size(), 1));
    role_.record_span(began, index_, ChunkId{});
    for (const Rank worker : workers) {
      Client& client = clients_.at(worker);
      client.stage = Stage::due;
      samples_ += client.push.samples;
      cut_due_ |= client.request.cut != 0;
      if (client.push.rows_refused == 0) continue;
      role_.events().record(EventLog::Refusal{role_.age(), index_, ChunkId{}, worker, client.request.clock});
      role_.log(
          Severity::warning,
          fmt::format("{} dropped {} rows of a push to table '{}' from worker {} at clock {}: the result would be "
                      "NaN or out of range",
                      role_.name(), client.push.rows_refused, name_, worker.value, client.request.clock.value));
    }
  }

  std::optional<RowChannel::Piece> answer(Client& client, float* buffer) {
    const RowMessage& request = client.request;
    RowChannel::Piece piece{{.kind = request.kind,
                             .cut = cut_due_ ? std::uint8_t{1} : std::uint8_t{0},
                             .epoch = epoch_,
                             .clock = scheduler_.lowest_clock(),
                             .samples = samples_,
                             .rows_stored = static_cast<std::uint32_t>(store_->records().size())}};
    if (!client.reads.empty()) {
      if (request.clock.value - scheduler_.lowest_clock().value > request.most_lag) return std::nullopt;
      store_->read(client.reads.front().bytes(), buffer);
      piece.bytes = client.reads.front().bytes().size() / sizeof(RowKey) * format().row_bytes();
      client.reads.pop_front();
    } else if (client.stage != Stage::due) {
      return std::nullopt;
    } else {
      piece.message.rows_refused = client.push.rows_refused;
      piece.message.rows_without_room = client.push.rows_without_room;
    }
    client.stage = Stage::none;
    bytes_out_ += piece.bytes;
    return piece;
  }

  Role& role_;
  std::size_t index_;
  std::string name_;
  std::shared_ptr<RowStore> store_;
  Scheduler scheduler_;
  std::map<Rank, Client> clients_;
  std::vector<RowPush*> pushes_;
  std::vector<Rank> members_;
  Epoch epoch_;
  std::uint64_t samples_ = 0;
  bool cut_due_ = false;
};

}  // namespace

std::uint64_t share_of_host(std::uint64_t host_bytes, std::span<const std::string> shards, std::size_t own) {
  const auto host_of = [](const std::string& address) { return Address::parse(address).host; };
  return host_bytes / 4 * 3 / static_cast<std::uint64_t>(std::ranges::count(shards, host_of(shards[own]), host_of));
}

std::unique_ptr<ServedTable> make_shard_rows(Role& role, std::size_t index, const TableSpec& spec, RowBudget& budget) {
  return std::make_unique<ShardRows>(role, index, spec, budget);
}

}  // namespace paceline

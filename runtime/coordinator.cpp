#include <algorithm>

#include <fmt/format.h>

#include "runtime/link_probe.hpp"
#include "runtime/wire/chunk_message.hpp"

namespace paceline {
namespace {

// Knows who is in the job, brings the workers together at cuts, and decides when it ends. No tensor passes through it.
class Coordinator final : public Role {
 public:
  Coordinator(Environment environment, Options options)
      : Role(std::move(environment), std::move(options), {RoleKind::coordinator}) {}

  awaitable<void> run(OnListening on_listening) { return start(serve(std::move(on_listening))); }

 private:
  awaitable<void> serve(OnListening on_listening) {
    open_seats();
    const auto address = listen(Address::parse(options().coordinator), Transport::tcp);
    if (on_listening) on_listening(address);
    co_await until([this] { return absent().empty(); }, options().timeouts.join,
                   [this] {
                     return fmt::format(
                         "{} did not join within {:g} s; start every role with this coordinator's address",
                         fmt::join(absent(), ", "), seconds(options().timeouts.join));
                   });
    co_await publish();
    while (true) {
      co_await until([this] { return view_.members.empty() || late().size() < view_.members.size(); });
      co_await until([this] { return late().empty(); }, options().timeouts.wait,
                     [this] {
                       return fmt::format(
                           "{} kept the others waiting at a cut for {:g} s; see why, or raise the wait timeout",
                           fmt::join(late(), ", "), seconds(options().timeouts.wait));
                     });
      if (view_.members.empty()) break;
      merge_arrivals();
      co_await publish();
    }
    for (Peer* shard : shards_) shard->send(Farewell{});
    co_await finish();
  }

  void open_seats() {
    const auto workers = options().workers;
    const auto shards = options().shards;
    if (workers < 1 || workers > max_workers || shards > max_shards) {
      throw input_error("a job has 1 to {} workers and up to {} shards", max_workers, max_shards);
    }
    workers_.resize(workers);
    arrivals_.resize(workers);
    shards_.resize(std::size_t{shards} * options().shard_threads);
    seen_.resize(shards_.size());
    view_ = {.workers = workers,
             .shards = std::vector<std::string>(shards_.size()),
             .shard_threads = options().shard_threads};
    for (std::uint32_t rank = 0; rank < workers; ++rank) view_.members.push_back(Rank{rank});
  }

  [[nodiscard]] std::vector<std::string> absent() const {
    std::vector<std::string> names;
    for (const auto& [kind, seats] : {std::pair{RoleKind::worker, &workers_}, std::pair{RoleKind::shard, &shards_}}) {
      for (std::uint32_t rank = 0; rank < seats->size(); ++rank) {
        const Identity identity{kind, rank, kind == RoleKind::shard ? view_.shard_threads : 1};
        if ((*seats)[rank] == nullptr) names.push_back(identity.name());
      }
    }
    names.erase(std::unique(names.begin(), names.end()), names.end());
    return names;
  }

  [[nodiscard]] std::vector<std::string> late() const {
    std::vector<std::string> names;
    for (const Rank rank : view_.members) {
      if (!arrivals_[rank.value]) names.push_back(workers_[rank.value]->name());
    }
    return names;
  }

  // Makes the next view from what the workers brought.
  void merge_arrivals() {
    const Rank first = view_.members.front();
    states_.assign(view_.workers, {});
    view_.loader.reset();
    view_.copies_out = false;
    std::optional<LinkSpeed> speed;
    for (const Rank rank : view_.members) {
      Arrival arrival = std::exchange(arrivals_[rank.value], std::nullopt).value_or(Arrival{});
      if (rank == first) view_.new_table = arrival.new_table;
      if (arrival.new_table.has_value() != view_.new_table.has_value()) {
        throw input_error("of workers {} and {}, only one declares a table here; all must make the same calls",
                          first.value, rank.value);
      }
      if (arrival.new_table && view_.new_table) require_same(*view_.new_table, first, *arrival.new_table, rank);
      states_[rank.value] = std::move(arrival.state);
      if (arrival.link_speed) speed = arrival.link_speed;
      view_.copies_out |= arrival.copies_out;
      if (view_.loader) continue;
      if (arrival.loads) view_.loader = rank;
      std::ranges::transform(view_.clocks, arrival.clocks, view_.clocks.begin(),
                             [&](Clock ours, Clock theirs) { return arrival.loads ? theirs : std::max(ours, theirs); });
    }
    // The busiest link carries a flow for each worker, or for each shard.
    if (view_.new_table && speed) fit_to_link(*view_.new_table, *speed, std::max(view_.members.size(), shards_.size()));
    if (view_.new_table) view_.clocks.emplace_back();
  }

  // Shards first, so that none meets a request from a generation that it has not heard of.
  awaitable<void> publish() {
    view_.generation = view_.generation + 1;
    for (Peer* shard : shards_) shard->send(view_);
    const auto slowest = [this] { return std::ranges::min_element(seen_); };
    co_await until([&] { return shards_.empty() || *slowest() == view_.generation; }, options().timeouts.wait,
                   [&] {
                     return fmt::format("{} did not take up a view; look at that process",
                                        shards_[slowest() - seen_.begin()]->name());
                   });
    View with_states = view_;
    with_states.states = std::exchange(states_, {});
    const Control message = std::move(with_states);
    for (const Rank rank : view_.members) workers_[rank.value]->send(message);
  }

  void on_message(Peer& peer, Control message) override {
    const auto rank = peer.rank();
    const bool from_worker = rank < workers_.size() && workers_[rank] == &peer;
    const bool between_cuts = from_worker && view_.generation.value > 0 && !arrivals_[rank];
    if (const auto* hello = std::get_if<Hello>(&message)) {
      const bool is_shard = hello->kind == RoleKind::shard;
      if (admit(peer, *hello, is_shard ? shards_ : workers_) && is_shard) view_.shards[hello->rank] = hello->address;
    } else if (const auto* seen = std::get_if<ViewSeen>(&message); seen != nullptr && !from_worker) {
      seen_[rank] = seen->generation;
    } else if (auto* arrival = std::get_if<Arrival>(&message); arrival != nullptr && between_cuts) {
      if (arrival->generation != view_.generation || arrival->clocks.size() != view_.clocks.size()) throw out_of_turn();
      arrivals_[rank] = std::move(*arrival);
    } else if (std::holds_alternative<Farewell>(message) && between_cuts) {
      peer.expect_end();
      std::erase(view_.members, Rank{rank});
    } else {
      throw out_of_turn();
    }
  }

  std::vector<Peer*> workers_;
  std::vector<Peer*> shards_;
  std::vector<std::optional<Arrival>> arrivals_;
  std::vector<Generation> seen_;
  std::vector<std::string> states_;
  View view_;
};

}  // namespace

awaitable<void> run_coordinator(Environment environment, Options options, OnListening on_listening) {
  const auto coordinator = std::make_shared<Coordinator>(std::move(environment), std::move(options));
  co_await coordinator->run(std::move(on_listening));
}

awaitable<void> run_coordinator(Options options, OnListening on_listening) {
  const Environment environment = co_await host_environment(options.log);
  co_await run_coordinator(environment, options, on_listening);
}

}  // namespace paceline

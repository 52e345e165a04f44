#pragma once

#include <map>

#include "runtime/wire/role.hpp"

namespace paceline {

/// The coordinator's side of a rendezvous.
class RendezvousServer {
 public:
  /// Answers all once the last has spoken. Throws Error if the entry does not go with the others.
  void on_entry(Peer& peer, const RendezvousEntry& entry, const Options& job) {
    if (calls_.empty()) tasks_ = entry.tasks;
    if (entry.tasks != tasks_ || entry.task >= tasks_ || tasks_ > max_workers + max_shards ||
        !calls_.try_emplace(entry.task, Entrant{&peer, entry}).second) {
      throw out_of_turn();
    }
    if (calls_.size() == tasks_) answer(std::exchange(calls_, {}), job);
  }

  void on_lost(const Peer& peer) {
    std::erase_if(calls_, [&](const auto& call) { return call.second.peer == &peer; });
  }
  /// The tasks that an unfinished rendezvous waits for.
  [[nodiscard]] std::vector<std::string> absent() const {
    std::vector<std::string> names;
    for (std::uint32_t task = 0; task < tasks_ && !calls_.empty(); ++task) {
      if (!calls_.contains(task)) names.push_back(fmt::format("task {}", task));
    }
    return names;
  }

 private:
  struct Entrant {
    Peer* peer;
    RendezvousEntry entry;
    std::uint32_t turn = 0;
  };

  // Loopback is no address to give others, so tasks on our host get one that a task elsewhere came by.
  static void answer(std::map<std::uint32_t, Entrant> calls, const Options& job) {
    const RendezvousEntry& first = calls.at(0).entry;
    RendezvousResult result{.folder = first.folder, .shard_threads = job.shard_threads};
    std::string route;
    std::map<std::string, std::uint32_t> counts;
    std::multimap<std::uint32_t, Entrant*> by_place_on_host;
    for (auto& [task, call] : calls) {
      if (result.error.empty()) result.error = call.entry.error;
      if (route.empty() && call.entry.network != first.network) route = call.peer->link().info().local_host;
      by_place_on_host.emplace(counts[call.entry.network]++, &call);
    }
    for (std::uint32_t turn = 0; const auto& [place, call] : by_place_on_host) call->turn = turn++;
    for (const auto& [task, call] : calls) {
      result.route = call.entry.network == first.network ? route : "";
      result.turn = call.turn;
      call.peer->send(result);
      result.shards_before += call.turn < job.shards ? 1 : 0;
    }
  }

  std::uint32_t tasks_ = 0;
  std::map<std::uint32_t, Entrant> calls_;
};

}  // namespace paceline

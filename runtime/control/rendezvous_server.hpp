#pragma once

#include <map>

#include "runtime/wire/role.hpp"

namespace paceline {

/// The coordinator's side of a rendezvous.
class RendezvousServer {
 public:
  /// Answers all once the last has spoken. Throws Error if the call does not go with the others.
  void on_entry(Peer& peer, RendezvousEntry call) {
    if (calls_.empty()) tasks_ = call.tasks;
    if (call.tasks != tasks_ || call.task >= tasks_ || tasks_ > max_workers + max_shards ||
        !calls_.try_emplace(call.task, &peer, std::move(call.text)).second) {
      throw out_of_turn();
    }
    if (calls_.size() < tasks_) return;
    RendezvousResult entries;
    for (const auto& [task, caller] : calls_) {
      entries.texts.push_back(caller.second);
      entries.reached_at.push_back(caller.first->link().info().local_host);
    }
    const Control answer = std::move(entries);
    for (const auto& [task, caller] : std::exchange(calls_, {})) caller.first->send(answer);
  }

  void on_lost(const Peer& peer) {
    std::erase_if(calls_, [&](const auto& entry) { return entry.second.first == &peer; });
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
  std::uint32_t tasks_ = 0;
  std::map<std::uint32_t, std::pair<Peer*, std::string>> calls_;
};

}  // namespace paceline

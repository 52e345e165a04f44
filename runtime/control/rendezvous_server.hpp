#pragma once

#include <map>

#include "runtime/wire/peer.hpp"

namespace paceline {

/// The coordinator's side of a rendezvous.
class RendezvousServer {
 public:
  /// Answers all once the last has spoken. Throws Error if the call does not go with the others.
  void on_entry(Peer& peer, RendezvousEntry call);
  void on_lost(const Peer& peer);
  /// The tasks that an unfinished rendezvous waits for.
  [[nodiscard]] std::vector<std::string> absent() const;

 private:
  std::uint32_t tasks_ = 0;
  std::map<std::uint32_t, std::pair<Peer*, std::string>> calls_;
};

}  // namespace paceline

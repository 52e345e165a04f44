#pragma once

#include <paceline/worker.hpp>

#include "runtime/link_probe.hpp"
#include "runtime/ring/neighbours.hpp"
#include "runtime/worker/worker_table.hpp"

namespace paceline {

/// What stands behind Worker: its links, its tables, and its side of a cut. Callers of its coroutines keep it alive.
class WorkerRole final : public Role {
 public:
  static awaitable<Worker> join(Environment environment, Options options);

  WorkerRole(Environment environment, const Options& options);

  [[nodiscard]] const std::vector<Peer*>& shards() const { return shards_; }
  [[nodiscard]] std::uint32_t workers() const { return workers_; }
  [[nodiscard]] const std::vector<Rank>& members() const { return view_.members; }
  /// This worker's place among the members.
  [[nodiscard]] std::uint32_t place() const;
  /// Whether this worker is the one that overwrites the tables at the present cut.
  [[nodiscard]] bool loads() const { return loads_; }
  [[nodiscard]] Neighbours& neighbours() { return neighbours_; }
  /// Waits until there is a link to another worker, while a table on a ring is being declared. Both sides must call it.
  awaitable<Peer*> link_to(Rank rank);
  /// The shards, then the other workers that there are links to.
  [[nodiscard]] std::vector<const Peer*> data_peers() const;
  [[nodiscard]] Generation generation() const { return view_.generation; }
  /// A worker's own deadline. It comes after those of the shards and the coordinator, who know whom to blame.
  [[nodiscard]] Duration backstop() const { return options().timeouts.wait + options().timeouts.silence; }
  /// Throws Error unless the user may start something now.
  void require_usable() const;

  awaitable<Table> declare(std::string name, std::vector<TensorSpec> tensors, Plan plan);
  /// `load` may be null. The tables are in the result only if `copy_out`.
  awaitable<Snapshot> cut(std::string state, bool copy_out, const Snapshot* load);
  awaitable<void> leave();

 private:
  /// What this worker does at a cut, besides taking part.
  struct Errand {
    Arrival arrival;
    std::vector<std::uint32_t> places;  // Of a new table's tensors.
    const std::vector<TensorSpec>* initial = nullptr;
    const Snapshot* load = nullptr;
    Snapshot result;
  };

  awaitable<void> connect();
  awaitable<void> time_a_link();
  void log_transports(const std::vector<const Peer*>& peers) const;
  void require_between_steps() const;
  [[nodiscard]] Arrival arrival() const;
  awaitable<void> take_part(Errand& errand);
  awaitable<void> meet(Arrival arrival);
  awaitable<void> open_table(Errand& errand);
  awaitable<void> store(const Errand& errand);

  void on_message(Peer& peer, Control message) override;
  void on_table_message(Peer& peer, const Header& header, Lease lease) override;

  Peer* coordinator_ = nullptr;
  std::vector<Peer*> shards_;
  std::uint32_t workers_ = 0;
  std::vector<std::unique_ptr<WorkerTable>> tables_;
  LinkProbe probe_;
  std::optional<LinkSpeed> link_speed_;
  Neighbours neighbours_{*this};
  std::string address_;  // Empty until a ring needs it.
  std::vector<std::string> addresses_;
  View view_;
  bool loads_ = false;
  bool awaits_view_ = true;
  bool at_cut_ = false;
};

}  // namespace paceline

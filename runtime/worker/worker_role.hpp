#pragma once

#include <paceline/worker.hpp>

#include "runtime/worker/worker_table.hpp"

namespace paceline {

/// What stands behind Worker: its links, its tables, and its side of a cut. Callers of its coroutines keep it alive.
class WorkerRole final : public Role {
 public:
  static awaitable<Worker> join(Environment environment, Options options);

  WorkerRole(Environment environment, Options options);

  [[nodiscard]] const std::vector<Peer*>& shards() const { return shards_; }
  [[nodiscard]] std::uint32_t workers() const { return workers_; }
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
    std::function<void()> on_arrival;          // When all have come.
    std::function<awaitable<void>()> on_load;  // If this worker is the one that loads.
    bool copy_out = false;
    Snapshot result;
  };

  awaitable<void> connect();
  void log_transports() const;
  void require_between_steps() const;
  [[nodiscard]] Arrival arrival() const;
  awaitable<void> take_part(Errand& errand);
  awaitable<void> meet(Arrival arrival);
  awaitable<void> store_all(const Snapshot& snapshot);
  awaitable<void> store_initial(const std::vector<TensorSpec>& tensors);

  void on_message(Peer& peer, Control message) override;
  void on_table_message(Peer& peer, const Header& header, Lease lease) override;

  Peer* coordinator_ = nullptr;
  std::vector<Peer*> shards_;
  std::uint32_t workers_ = 0;
  std::vector<std::unique_ptr<WorkerTable>> tables_;
  View view_;
  bool awaits_view_ = true;
  bool at_cut_ = false;
};

}  // namespace paceline

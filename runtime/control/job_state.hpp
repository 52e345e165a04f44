#pragma once

#include <map>

#include "runtime/wire/control.hpp"

namespace paceline {

/// Decides what each view says: who the members are, and what they do next once all have arrived. It does no I/O.
/// A task that a lost worker left undone is simply set again, so a cut survives any loss that the job does.
class Agenda {
 public:
  using Arrivals = std::map<Rank, Arrival>;

  /// The first view.
  Agenda(std::uint32_t workers, std::vector<std::string> shards, std::uint32_t shard_threads);

  [[nodiscard]] const View& view() const { return view_; }
  /// As they were declared.
  [[nodiscard]] const std::vector<TableSpec>& tables() const { return tables_; }
  [[nodiscard]] bool is_member(Rank rank) const;

  /// Whether these arrivals begin a cut that a late worker can enter at.
  [[nodiscard]] bool admits_at(const Arrivals& arrivals) const;
  void admit(Rank rank);
  void remove(Rank rank, bool lost);
  /// Just before advance().
  void replace_shard(std::uint32_t rank, std::string address);

  /// Notes that the ring cannot go on. Returns whether the workers have yet to be told.
  [[nodiscard]] bool break_ring();
  /// Whether the view's task would use a ring that has a gap, as a worker's leaving makes without a word.
  [[nodiscard]] bool needs_a_broken_ring() const { return view_.task == Task::keep && ring_ == Ring::broken; }
  /// Whether a link between workers that failed in `epoch` belonged to a ring that is still in use.
  [[nodiscard]] bool ring_stands_since(Epoch epoch) const;

  /// Makes the next view, from an arrival of each member. Throws Error if the job cannot go on.
  void advance(Arrivals arrivals);

 private:
  enum class Ring : std::uint8_t { none, whole, broken };

  void begin(Arrivals& arrivals);
  void add_table(const Arrivals& arrivals);
  [[nodiscard]] const Plan& plan_of(std::uint32_t table) const;
  void require_same_rounds(const Arrivals& arrivals) const;
  [[nodiscard]] bool needs_ring() const;
  void tick_off();
  [[nodiscard]] Task next_task() const;
  void prepare(const Arrivals& arrivals);
  void choose_survivor(const Arrivals& arrivals);
  void choose_loader(const Arrivals& arrivals);

  View view_;
  std::vector<TableSpec> tables_;
  std::optional<Replan> replan_;  // Until the view has it.
  Ring ring_ = Ring::none;
  Epoch ring_opened_;
  bool break_told_ = false;
  bool ring_grows_ = false;
  bool must_rebuild_ = false;
  bool must_open_ = false;
  bool must_restore_ = false;
  bool must_load_ = false;
  bool has_loaded_ = false;      // Until all have read it.
  bool needs_deposits_ = false;  // At this cut.
  bool must_deposit_ = false;
  bool must_read_ = false;
};

}  // namespace paceline

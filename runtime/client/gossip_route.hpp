#pragma once

#include <deque>
#include <map>

#include "runtime/client/reduction.hpp"
#include "runtime/client/route.hpp"
#include "runtime/consistency/gossip_graph.hpp"

namespace paceline {

/// The worker runs the rule on a replica that only its loop touches, and a step ends with a copy of that. So the loop
/// can answer a peer however long the program computes.
///
/// An exchange goes chunk by chunk. One side offers its values; the other takes a difference off its own, and answers
/// with that for the first to add. So the sum over the replicas is kept, whatever either does meanwhile.
class GossipRoute final : public Route {
 public:
  GossipRoute(WorkerTable& table, std::shared_ptr<Arena> replica);

  awaitable<void> open() override;
  void begin() override { unready_ = chunks_.size(); }
  void on_ready(std::uint32_t chunk, std::uint64_t used) override;
  void on_message(Peer& peer, const Header& header, Lease lease) override;
  [[nodiscard]] std::string awaited() const override;

  /// Looks whether the partner has gone, or fallen silent.
  void on_tick() { advance(); }
  void on_eviction(Rank rank);
  /// Whether an exchange that this worker started is under way.
  [[nodiscard]] bool is_exchanging() const { return partner_ != nullptr; }
  [[nodiscard]] bool has_diverged() const { return known_samples() > 0; }
  /// See Arrival.
  [[nodiscard]] std::map<Rank, std::uint64_t> samples_to_report() const;
  /// The part of the table's samples that was pushed since this route was opened.
  [[nodiscard]] std::uint64_t counted_samples() const { return counted_; }

 private:
  struct Buffer final : Done {
    void on_done(bool /*sent*/) override { route->advance(); }
    GossipRoute* route = nullptr;
    LocalSpan memory;
    std::optional<std::uint32_t> offered;  // The chunk whose answer is awaited.
  };
  struct Neighbour {
    Peer* peer = nullptr;
    std::vector<Buffer> answers;
    std::deque<std::pair<std::uint32_t, Lease>> offers;  // That wait for one of those.
  };

  [[nodiscard]] std::vector<Buffer> make_buffers(std::size_t set);
  [[nodiscard]] static Buffer* free_among(std::vector<Buffer>& buffers);
  [[nodiscard]] std::uint32_t samples_chunk() const { return static_cast<std::uint32_t>(chunks_.size()); }
  [[nodiscard]] std::span<std::byte> values_of(std::uint32_t chunk);
  [[nodiscard]] std::uint64_t known_samples() const;
  [[nodiscard]] bool is_gone(const Neighbour& neighbour) const;
  [[nodiscard]] bool must_wait() const;

  void take_turn();
  void advance();
  void send(Neighbour& to, std::uint32_t chunk, bool is_answer, Buffer& buffer, std::size_t bytes);
  void answer(Neighbour& to, std::uint32_t chunk, std::span<const std::byte> offer, Buffer& buffer);
  void take_answer(const Neighbour& from, std::uint32_t chunk, std::span<const std::byte> difference);
  void take_samples(std::span<const std::byte> counts);
  void add(std::uint32_t chunk, const float* difference, float sign);
  void end_step();

  WorkerTable& table_;
  std::shared_ptr<Arena> replica_;
  std::vector<Rank> members_;
  std::uint32_t place_;
  GossipGraph graph_;
  const std::vector<Chunk>& chunks_;
  Reduction reduction_;
  std::uint32_t window_;
  std::size_t buffer_bytes_;
  std::shared_ptr<Arena> buffers_;
  std::map<std::uint32_t, Neighbour> neighbours_;  // By place.
  std::vector<std::uint64_t> samples_;             // By place: the most that each is known to have pushed.
  std::uint64_t counted_ = 0;
  Epoch cut_due_in_;

  std::size_t unready_ = 0;
  std::vector<bool> refused_;
  bool is_ending_step_ = false;

  std::uint64_t turn_ = 0;
  Neighbour* partner_ = nullptr;
  std::uint64_t age_ = 0;  // Of that exchange, in steps.
  std::uint32_t offered_ = 0;
  std::vector<Buffer> offers_;
  std::uint64_t bytes_sent_ = 0;  // Since the last step.
};

}  // namespace paceline

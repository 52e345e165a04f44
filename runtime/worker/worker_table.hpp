#pragma once

#include <atomic>

#include <paceline/table.hpp>

#include "runtime/layout.hpp"
#include "runtime/role.hpp"
#include "runtime/wire/chunk_message.hpp"
#include "transport/loop/handler_memory.hpp"

namespace paceline {

class WorkerRole;

/// A worker's copy of a table, and the one operation that it has under way: one request for each chunk, sent in order
/// as the chunks become ready. Its role owns it. Worker's executor only, except where said.
class WorkerTable {
 public:
  enum class Mark : std::uint8_t { none, ready, unused };

  /// `declared` gives, for each tensor as the user numbered them, its place in the spec.
  WorkerTable(WorkerRole& role, std::size_t index, TableSpec spec, std::vector<std::uint32_t> declared);
  WorkerTable(const WorkerTable&) = delete;
  WorkerTable& operator=(const WorkerTable&) = delete;

  [[nodiscard]] WorkerRole& role() const { return role_; }
  [[nodiscard]] const TableSpec& spec() const { return spec_; }
  [[nodiscard]] const Layout& layout() const { return layout_; }
  /// A user's number for a tensor, as a place in the spec. Any thread.
  [[nodiscard]] std::uint32_t place_of(std::size_t tensor) const;
  [[nodiscard]] std::span<float> weights(std::uint32_t place) const { return part(*weights_, place); }
  [[nodiscard]] std::span<float> gradient(std::uint32_t place) const { return part(*gradients_, place); }

  /// Throws Error if an operation is under way.
  void require_idle() const;
  [[nodiscard]] Clock clock() const { return clock_; }
  [[nodiscard]] std::uint64_t samples() const { return samples_; }
  void set_clock(Clock clock) { clock_ = clock; }
  void set_samples(std::uint64_t samples) { samples_ = samples; }

  /// Starts an operation. Fetch and store move `array` through the weights' memory.
  void begin(Operation operation, std::uint64_t samples = 0, std::uint32_t array = weights_array);
  /// Any thread.
  void mark(std::uint32_t place, Mark mark);
  /// Sends what is left, and waits until every chunk is answered and no link reads our memory.
  awaitable<StepResult> finish();

  void on_reply(std::uint32_t shard, const ChunkReply& reply, std::size_t bytes);

 private:
  struct Request final : Done {
    void on_done(bool /*sent*/) override { table->count_down(); }

    WorkerTable* table = nullptr;
    bool unanswered = false;
  };

  [[nodiscard]] std::span<float> part(Arena& arena, std::uint32_t place) const;
  [[nodiscard]] std::optional<std::uint64_t> used_segments(const Chunk& chunk) const;
  void send_ready();
  void count_down();
  [[nodiscard]] std::string complaint() const;

  WorkerRole& role_;
  std::size_t index_;
  TableSpec spec_;
  std::vector<std::uint32_t> declared_;
  Layout layout_;
  std::shared_ptr<Arena> weights_;
  std::shared_ptr<Arena> gradients_;
  Clock clock_;
  std::uint64_t samples_ = 0;

  bool busy_ = false;
  bool finishing_ = false;
  ChunkRequest message_;
  std::vector<Request> requests_;
  std::size_t sent_ = 0;
  std::size_t events_to_come_ = 0;  // Two for each chunk: its Done, and its reply.
  StepResult result_;
  std::chrono::microseconds began_{};

  std::vector<std::atomic<Mark>> marks_;
  std::atomic<bool> doorbell_rung_ = false;
  HandlerMemory doorbell_{};
};

}  // namespace paceline

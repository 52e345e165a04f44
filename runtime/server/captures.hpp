#pragma once

#include <functional>
#include <memory>

#include "runtime/consistency/scheduler.hpp"
#include "runtime/wire/subscription.hpp"

namespace paceline {

/// The versions of one partition that subscribers wait for or read. No push ever waits for one.
///
/// Chunks take pushes in different orders, so there may be no moment at which all have the same ones. A chunk is
/// therefore copied before its first push from beyond the version, and the steps of the version's remaining pushes are
/// added to that copy. A sparse partition counts as one chunk with no weights.
class Captures {
 public:
  struct Capture {
    enum class State : std::uint8_t { waiting, whole, lost };

    VersionVector version;
    /// Called once, as it stops waiting, and between two updates.
    std::function<void(const Capture&)> on_end;
    State state = State::waiting;
    std::size_t lacking = 0;  ///< Pairs of a chunk and a worker that are not at the version yet.
    std::size_t chunks_taken = 0;
    std::map<std::size_t, std::vector<float>> copies;
  };
  struct Source {
    std::size_t chunks = 0;
    std::function<const Scheduler&(std::size_t)> scheduler;
    std::function<std::span<const float>(std::size_t)> weights;
  };

  explicit Captures(Source source) : source_(std::move(source)) {}

  [[nodiscard]] bool has_chunks() const { return source_.chunks > 0; }
  [[nodiscard]] VersionVector highest(std::span<const Rank> members) const;
  /// Of a version that is whole: it has every update that is stamped earlier than this.
  [[nodiscard]] Clock complete_before(const VersionVector& version) const;

  /// Whether another may begin. Each may come to copy the whole partition, so they are few unless that is small.
  [[nodiscard]] bool has_room() const;
  /// No chunk may be beyond the version yet. It is kept for as long as the result is.
  [[nodiscard]] std::shared_ptr<Capture> begin(VersionVector version, std::function<void(const Capture&)> on_end);
  /// Appends the next chunks of one that is whole. Returns false unless it is one of these, and has so many left.
  [[nodiscard]] bool take(Capture& capture, std::size_t chunks, std::vector<float>& values) const;

  /// Around each update, whose `pushes` the chunk's scheduler has counted.
  void before_update(std::size_t chunk, std::span<const Rank> pushes) {
    if (!captures_.empty()) preserve(chunk, pushes);
  }
  void after_update(std::size_t chunk, std::span<const Rank> pushes) {
    if (!captures_.empty()) follow(chunk, pushes);
  }
  /// The members change, so those that wait are lost.
  void give_up();
  /// The same, and the weights may then change by other means than updates.
  void interrupt();

 private:
  void preserve(std::size_t chunk, std::span<const Rank> pushes);
  void follow(std::size_t chunk, std::span<const Rank> pushes);
  [[nodiscard]] bool includes(const Capture& capture, std::size_t chunk, std::span<const Rank> pushes) const;
  void copy(Capture& capture, std::size_t chunk) const;
  void for_each(const auto& visit);

  Source source_;
  std::vector<std::weak_ptr<Capture>> captures_;
  std::vector<float> before_;  // Of the update under way, if a copy is to get its step.
};

}  // namespace paceline

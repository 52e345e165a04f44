#pragma once

#include <cstdint>
#include <map>
#include <string>

/// A scheduler of your own, as a shared library. It needs this header alone; examples/forgetful.cpp is one.
namespace paceline {

/// Decides for one chunk, on its shard's loop, so it must be quick. What it throws fails the job. Paceline keeps the
/// clocks, and sees to it that no decision can hang a job.
class Policy {
 public:
  struct Push {
    std::uint32_t worker = 0;
    std::uint64_t clock = 0;
    std::uint64_t staleness = 0;  ///< The updates that the chunk has had since this worker read it.
    std::uint32_t gathered = 0;   ///< The pushes that are kept for the next update, without this one.
    std::uint32_t workers = 0;    ///< That take part now.
    double seconds = 0;           ///< Since the shard started.
  };

  struct Decision {
    enum class Action : std::uint8_t {
      apply,   ///< Make an update now, of the mean of this push and those that were gathered.
      gather,  ///< Keep it for the next update, or for the next cut.
      drop,
    };

    Action action = Action::apply;
    double weight = 1;  ///< For apply: a factor on the update's rate. Finite, and at least 0.
  };

  struct Read {
    std::uint32_t worker = 0;
    std::uint64_t clock = 0;
    std::uint64_t lead = 0;  ///< The clocks by which it is ahead of the slowest worker.
  };

  virtual ~Policy() = default;

  [[nodiscard]] virtual Decision on_push(const Push& push) = 0;
  /// A read that is refused waits, and is asked about again after each push. The slowest worker's never waits.
  [[nodiscard]] virtual bool may_read(const Read& /*read*/) const { return true; }
};

using PolicySettings = std::map<std::string, std::string>;

}  // namespace paceline

/// The library defines this, and returns a new object. It throws std::exception if a setting is wrong.
extern "C" paceline::Policy* paceline_policy_1(const paceline::PolicySettings& settings);

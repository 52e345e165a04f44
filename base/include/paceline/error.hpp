#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace paceline {

/// A user's or a peer's fault. The message says what happened, where, and how to mend it.
class Error : public std::runtime_error {
 public:
  enum class Kind : std::uint8_t {
    input,    ///< A setting, file or argument is wrong; trying again unchanged cannot help.
    running,  ///< Something failed while the job ran.
  };

  enum class Outcome : std::uint8_t {
    failed,
    evicted,    ///< The job may go on, but without the role that threw this.
    resumable,  ///< Too many processes were lost. The job has ended, and can start again from a checkpoint.
  };

  explicit Error(const std::string& message, Kind kind = Kind::running, Outcome outcome = Outcome::failed)
      : std::runtime_error(message), kind_(kind), outcome_(outcome) {}

  [[nodiscard]] Kind kind() const noexcept { return kind_; }
  [[nodiscard]] Outcome outcome() const noexcept { return outcome_; }

 private:
  Kind kind_;
  Outcome outcome_;
};

}  // namespace paceline

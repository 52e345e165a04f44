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

  explicit Error(const std::string& message, Kind kind = Kind::running) : std::runtime_error(message), kind_(kind) {}

  [[nodiscard]] Kind kind() const noexcept { return kind_; }

 private:
  Kind kind_;
};

}  // namespace paceline

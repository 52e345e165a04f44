#pragma once

#include <optional>
#include <string>

#include "transport/link.hpp"

namespace paceline {

class SocketStream;

/// The two sides of a handshake in lockstep: each step sends one note each way, so either can give up at any step.
class Negotiation {
 public:
  explicit Negotiation(SocketStream& stream) : stream_(stream) {}

  /// Returns what the peer says at the same step. Throws Error if it has given up instead.
  awaitable<std::string> exchange(std::string ours = {});
  /// Runs `steps` while the peer runs its own. If either throws Error, both sides get one and are in step again. This
  /// throws only if the connection fails.
  awaitable<std::optional<Error>> attempt(awaitable<void> steps);

 private:
  enum class Outcome : std::uint16_t { fine, failed, failed_for_good };
  struct Note;

  awaitable<Note> swap(Outcome outcome, std::string text);

  SocketStream& stream_;
};

}  // namespace paceline

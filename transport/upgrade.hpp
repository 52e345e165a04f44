#pragma once

#include <memory>

#include "transport/negotiation.hpp"

namespace paceline {

/// One attempt to move a TCP connection onto a faster transport.
class Upgrade {
 public:
  virtual ~Upgrade() = default;

  /// Both sides call it, and it throws Error with the reason why not. Neither starts its link before both have
  /// returned. `socket` is the TCP connection, which stays the caller's.
  virtual awaitable<std::shared_ptr<Link>> run(Negotiation& negotiation, bool connected, int socket, LinkInfo info) = 0;
};

}  // namespace paceline

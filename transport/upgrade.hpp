#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "transport/link.hpp"

namespace paceline {

/// Where the listening side waits for a second connection, and the number that proves that it is the same peer.
struct Offer {
  std::string place;
  std::uint64_t token = 0;
};

/// One attempt to move a TCP connection onto a faster transport. Each method throws Error with the reason why not.
/// `socket` is the TCP connection, which stays the caller's.
class Upgrade {
 public:
  virtual ~Upgrade() = default;

  /// The connecting side.
  virtual awaitable<std::shared_ptr<Link>> connect(Offer offer, int socket, LinkInfo info) = 0;

  /// The listening side calls these in turn. It calls accept() once the other side has said that it got through.
  [[nodiscard]] virtual std::string listen(const std::string& local_host, std::uint64_t token) = 0;
  virtual awaitable<void> meet(std::function<bool()> peer_gave_up) = 0;
  [[nodiscard]] virtual std::shared_ptr<Link> accept(int socket, LinkInfo info) = 0;
};

}  // namespace paceline

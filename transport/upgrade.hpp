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
/// Both sides go through the steps in this order, and tell each other over TCP how each went.
class Upgrade {
 public:
  virtual ~Upgrade() = default;

  /// The listening side calls the first two, and the other side the third.
  [[nodiscard]] virtual std::string listen(const std::string& local_host, std::uint64_t token) = 0;
  virtual awaitable<void> meet(std::function<bool()> peer_gave_up) = 0;
  virtual awaitable<void> connect(Offer offer) = 0;

  /// Readies this side for a trial transfer, and returns what the other must know of it.
  [[nodiscard]] virtual std::string prepare_trial() = 0;
  virtual awaitable<void> run_trial(std::string peers_word) = 0;

  /// `socket` is the TCP connection, which stays the caller's.
  [[nodiscard]] virtual std::shared_ptr<Link> make_link(int socket, LinkInfo info) = 0;
};

}  // namespace paceline

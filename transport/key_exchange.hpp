#pragma once

#include "transport/openssl.hpp"
#include "transport/secret.hpp"

namespace paceline {

/// One side of X25519, for processes that must agree on a secret through a launcher that others may read. Methods throw
/// Error.
class KeyExchange {
 public:
  KeyExchange();

  [[nodiscard]] Secret::Key public_key() const;
  /// What the other side gets too, and nobody else can.
  [[nodiscard]] Secret::Key shared_key(const Secret::Key& others) const;

 private:
  OwnedKey own_;
};

}  // namespace paceline

#include "transport/key_exchange.hpp"

#include <openssl/sha.h>

namespace paceline {

KeyExchange::KeyExchange()
    : own_(owned_key(
          ::EVP_PKEY_new_raw_private_key(EVP_PKEY_X25519, nullptr, Secret::random_key().data(), sizeof(Secret::Key)),
          "X25519")) {}

Secret::Key KeyExchange::public_key() const {
  Secret::Key key{};
  auto size = key.size();
  require_openssl(::EVP_PKEY_get_raw_public_key(own_.get(), key.data(), &size) == 1, "X25519");
  return key;
}

Secret::Key KeyExchange::shared_key(const Secret::Key& others) const {
  const auto peer =
      owned_key(::EVP_PKEY_new_raw_public_key(EVP_PKEY_X25519, nullptr, others.data(), others.size()), "X25519");
  const std::unique_ptr<EVP_PKEY_CTX, decltype(&::EVP_PKEY_CTX_free)> context(::EVP_PKEY_CTX_new(own_.get(), nullptr),
                                                                              ::EVP_PKEY_CTX_free);
  Secret::Key point{};
  Secret::Key key{};
  auto size = point.size();
  require_openssl(context && ::EVP_PKEY_derive_init(context.get()) == 1 &&
                      ::EVP_PKEY_derive_set_peer(context.get(), peer.get()) == 1 &&
                      ::EVP_PKEY_derive(context.get(), point.data(), &size) == 1 &&
                      ::SHA256(point.data(), size, key.data()) != nullptr,
                  "X25519");
  return key;
}

}  // namespace paceline

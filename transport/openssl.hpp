#pragma once

#include <openssl/evp.h>

#include <memory>

#include "base/errors.hpp"

namespace paceline {

inline void require_openssl(bool succeeded, std::string_view algorithm) {
  if (!succeeded) throw input_error("OpenSSL offers no {}; check the providers in its openssl.cnf", algorithm);
}

using OwnedKey = std::unique_ptr<EVP_PKEY, decltype(&::EVP_PKEY_free)>;

inline OwnedKey owned_key(EVP_PKEY* key, std::string_view algorithm) {
  require_openssl(key != nullptr, algorithm);
  return {key, ::EVP_PKEY_free};
}

}  // namespace paceline

#include "transport/credentials.hpp"

#include <openssl/hmac.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <fmt/ranges.h>

#include "transport/openssl.hpp"

namespace paceline {
namespace {

// A stranger is shown a signature of the root's key, and may try guesses on it. This makes each cost some 20 ms.
constexpr int stretching_rounds = 100'000;
constexpr const char* root_name = "paceline root";

OwnedKey root_key(const Secret& secret) {
  constexpr std::string_view salt = root_name;
  Secret::Key seed{};
  require_openssl(::PKCS5_PBKDF2_HMAC(reinterpret_cast<const char*>(secret.key().data()), sizeof seed,
                                      reinterpret_cast<const unsigned char*>(salt.data()), salt.size(),
                                      stretching_rounds, ::EVP_sha256(), sizeof seed, seed.data()) == 1,
                  "PBKDF2");
  return owned_key(::EVP_PKEY_new_raw_private_key(EVP_PKEY_ED25519, nullptr, seed.data(), seed.size()), "Ed25519");
}

template <class Write>
std::string pem(Write write) {
  const std::unique_ptr<BIO, decltype(&::BIO_free)> memory(::BIO_new(::BIO_s_mem()), ::BIO_free);
  require_openssl(memory && write(memory.get()) == 1, "PEM");
  char* text = nullptr;
  const auto size = BIO_get_mem_data(memory.get(), &text);
  return {text, static_cast<std::size_t>(size)};
}

// It holds at all times, since the hosts' clocks may differ.
std::string certify(const char* name, EVP_PKEY* key, EVP_PKEY* root) {
  const std::unique_ptr<X509, decltype(&::X509_free)> owner(::X509_new(), ::X509_free);
  X509* certificate = owner.get();
  const auto call = [](X509_NAME* whom, const char* text) {
    return ::X509_NAME_add_entry_by_txt(whom, "CN", MBSTRING_ASC, reinterpret_cast<const unsigned char*>(text), -1, -1,
                                        0);
  };
  const auto extend = [certificate](int kind, const std::string& value) {
    X509_EXTENSION* extension = ::X509V3_EXT_conf_nid(nullptr, nullptr, kind, value.c_str());
    const int added = extension != nullptr ? ::X509_add_ext(certificate, extension, -1) : 0;
    ::X509_EXTENSION_free(extension);
    return added;
  };
  require_openssl(certificate != nullptr && ::X509_set_version(certificate, X509_VERSION_3) == 1 &&
                      ::ASN1_INTEGER_set_uint64(::X509_get_serialNumber(certificate),
                                                key == root ? 1 : Secret::random_number()) == 1 &&
                      ::ASN1_TIME_set_string(::X509_getm_notBefore(certificate), "700101000000Z") == 1 &&
                      ::ASN1_TIME_set_string(::X509_getm_notAfter(certificate), "99991231235959Z") == 1 &&
                      call(::X509_get_subject_name(certificate), name) == 1 &&
                      call(::X509_get_issuer_name(certificate), root_name) == 1 &&
                      (key == root ? extend(NID_basic_constraints, "critical,CA:TRUE")
                                   : extend(NID_subject_alt_name, fmt::format("DNS:{}", name))) == 1 &&
                      ::X509_set_pubkey(certificate, key) == 1 && ::X509_sign(certificate, root, nullptr) > 0,
                  "certificates");
  return pem([certificate](BIO* to) { return ::PEM_write_bio_X509(to, certificate); });
}

}  // namespace

std::string root_certificate(const Secret& secret) {
  const auto root = root_key(secret);
  return certify(root_name, root.get(), root.get());
}

// Not every TLS library takes Ed25519 for the handshake itself.
ServerCertificate server_certificate(const Secret& secret) {
  const auto key = owned_key(::EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"), "P-256");
  return {certify(certified_name, key.get(), root_key(secret).get()), pem([&](BIO* to) {
            return ::PEM_write_bio_PrivateKey(to, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
          })};
}

std::string authorization(const Secret& secret) {
  constexpr std::string_view purpose = "batches";
  Secret::Key token{};
  require_openssl(
      ::HMAC(::EVP_sha256(), secret.key().data(), sizeof token, reinterpret_cast<const unsigned char*>(purpose.data()),
             purpose.size(), token.data(), nullptr) != nullptr,
      "HMAC");
  return fmt::format("Bearer {:02x}", fmt::join(token, ""));
}

bool is_authorized(const Secret& secret, std::string_view header) {
  const auto wanted = authorization(secret);
  return header.size() == wanted.size() && ::CRYPTO_memcmp(header.data(), wanted.data(), wanted.size()) == 0;
}

}  // namespace paceline

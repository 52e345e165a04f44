#pragma once

#include "transport/secret.hpp"

/// What stands for the secret where TLS has no pre-shared keys, as in gRPC. All throw Error.
namespace paceline {

/// The name in every server's certificate.
constexpr const char* certified_name = "paceline";

/// In PEM. Its key follows from the secret, so whoever knows that can make it, and can trust what it has signed.
[[nodiscard]] std::string root_certificate(const Secret& secret);

/// In PEM.
struct ServerCertificate {
  std::string certificate;
  std::string key;
};
/// For a new key, and signed by the root's.
[[nodiscard]] ServerCertificate server_certificate(const Secret& secret);

/// The value of a client's `authorization` header. It opens a batch service, and no job.
[[nodiscard]] std::string authorization(const Secret& secret);
/// In constant time.
[[nodiscard]] bool is_authorized(const Secret& secret, std::string_view header);

}  // namespace paceline

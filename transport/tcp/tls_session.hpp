#pragma once

#include <sys/uio.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <paceline/error.hpp>

#include "transport/secret.hpp"

struct ssl_st;

namespace paceline {

/// TLS 1.3 on a connected socket, which it borrows and never blocks on. The job's secret is its pre-shared key, so each
/// side proves that it knows that, the connecting side first. Its methods throw Error.
class TlsSession {
 public:
  /// AES-GCM is good for 2^24.5 records under one key (RFC 8446, 5.5), and OpenSSL leaves counting them to us.
  static constexpr std::uint64_t most_records_per_key = std::uint64_t{1} << 22;

  TlsSession(int socket, const Secret& secret, bool is_connector, std::uint64_t records_per_key = most_records_per_key);
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;
  ~TlsSession();

  /// Returns whether the handshake is done. If not, call it again when the socket can be read.
  [[nodiscard]] bool shake_hands();
  /// Until this is called it reads no byte past the record that it needs, so the socket can go on without it.
  void read_ahead();

  /// Returns how many of these bytes the socket has taken. The next call must start with the rest.
  [[nodiscard]] std::size_t send(std::span<const iovec> parts);
  /// Writes only bytes that are proven to be the peer's. Returns 0 at the end of the stream, and nothing if the socket
  /// must be waited for.
  [[nodiscard]] std::optional<std::size_t> receive(std::span<const iovec> parts);

 private:
  struct Callbacks;

  void encrypt(std::span<const std::byte> record);
  [[nodiscard]] bool flush();
  [[nodiscard]] std::optional<std::size_t> outcome_of_read(int result);

  int socket_;
  Secret secret_;
  std::uint64_t records_per_key_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> ssl_;

  std::vector<std::byte> gathered_;  // Small parts, which share a record.
  std::vector<char> ciphertext_;
  std::size_t flushed_bytes_ = 0;
  std::size_t encrypted_bytes_ = 0;  // Of plain text that the ciphertext stands for.
  std::uint64_t records_ = 0;
  std::optional<Error> failure_;  // Of the socket. It cannot be thrown through OpenSSL.
  bool has_ended_ = false;
};

}  // namespace paceline

#include "transport/tcp/tls_session.hpp"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <algorithm>

#include "transport/tcp/socket_calls.hpp"

namespace paceline {
namespace {

constexpr std::size_t record_bytes = SSL3_RT_MAX_PLAIN_LENGTH;
// For one system call. It repays that, and stays in the second cache.
constexpr std::size_t tls_batch_bytes = 8 * record_bytes;
constexpr std::array<unsigned char, 8> key_identity{'p', 'a', 'c', 'e', 'l', 'i', 'n', 'e'};
constexpr const char* suite_name = "TLS_AES_128_GCM_SHA256";
constexpr std::array<unsigned char, 2> suite_code{0x13, 0x01};

// The queue is the thread's, and an entry left in it would be blamed on the next call.
unsigned long take_tls_error() {
  const auto code = ::ERR_peek_error();
  ::ERR_clear_error();
  return code;
}

std::string_view reason_of(unsigned long code) {
  const char* reason = ::ERR_reason_error_string(code);
  return reason != nullptr ? reason : "no reason given";
}

void require_tls(bool succeeded) {
  if (!succeeded) throw input_error("OpenSSL cannot set up TLS 1.3: {}", reason_of(take_tls_error()));
}

}  // namespace

struct TlsSession::Callbacks {
  static TlsSession& of(BIO* channel) { return *static_cast<TlsSession*>(::BIO_get_data(channel)); }

  static int write(BIO* channel, const char* data, int bytes) try {
    auto& ciphertext = of(channel).ciphertext_;
    ciphertext.insert(ciphertext.end(), data, data + bytes);
    return bytes;
  } catch (const std::bad_alloc&) {
    return -1;
  }

  // The end of the stream looks like a pause to OpenSSL. A link has its own goodbye, and so sees a cut for what it is.
  static int read(BIO* channel, char* data, int bytes) {
    TlsSession& session = of(channel);
    const iovec part{data, static_cast<std::size_t>(bytes)};
    BIO_clear_retry_flags(channel);
    try {
      const auto count = receive_some(session.socket_, {&part, 1});
      if (count && *count > 0) return static_cast<int>(*count);
      session.has_ended_ = count.has_value();
    } catch (const Error& error) {
      session.failure_ = error;
    }
    BIO_set_retry_read(channel);
    return -1;
  }

  static long control(BIO* /*channel*/, int command, long /*number*/, void* /*data*/) {
    return command == BIO_CTRL_FLUSH ? 1 : 0;
  }

  static SSL_SESSION* key_of(SSL* ssl) {
    const Secret::Key& key = of(::SSL_get_rbio(ssl)).secret_.key();
    SSL_SESSION* session = ::SSL_SESSION_new();
    if (session != nullptr && ::SSL_SESSION_set1_master_key(session, key.data(), key.size()) == 1 &&
        ::SSL_SESSION_set_cipher(session, ::SSL_CIPHER_find(ssl, suite_code.data())) == 1 &&
        ::SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION) == 1) {
      return session;
    }
    ::SSL_SESSION_free(session);
    return nullptr;
  }

  static int offer_key(SSL* ssl, const EVP_MD* /*digest*/, const unsigned char** identity, std::size_t* bytes,
                       SSL_SESSION** session) {
    *identity = key_identity.data();
    *bytes = key_identity.size();
    *session = key_of(ssl);
    return *session != nullptr ? 1 : 0;
  }

  static int find_key(SSL* ssl, const unsigned char* /*identity*/, std::size_t /*bytes*/, SSL_SESSION** session) {
    *session = key_of(ssl);
    return *session != nullptr ? 1 : 0;
  }

  // These two are never freed, since a loop's thread may outlast main().
  static SSL_CTX* make_context() {
    SSL_CTX* context = ::SSL_CTX_new(::TLS_method());
    require_tls(context != nullptr && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
                ::SSL_CTX_set_ciphersuites(context, suite_name) == 1 && ::SSL_CTX_set_num_tickets(context, 0) == 1);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    ::SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX);
    ::SSL_CTX_set_psk_use_session_callback(context, offer_key);
    ::SSL_CTX_set_psk_find_session_callback(context, find_key);
    ::SSL_CTX_set_default_read_buffer_len(context, tls_batch_bytes);
    return context;
  }

  static BIO_METHOD* make_method() {
    BIO_METHOD* method = ::BIO_meth_new(::BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "paceline");
    require_tls(method != nullptr && ::BIO_meth_set_write(method, write) == 1 &&
                ::BIO_meth_set_read(method, read) == 1 && ::BIO_meth_set_ctrl(method, control) == 1);
    return method;
  }
};

TlsSession::TlsSession(int socket, const Secret& secret, bool is_connector, std::uint64_t records_per_key)
    : socket_(socket), secret_(secret), records_per_key_(records_per_key), ssl_(nullptr, ::SSL_free) {
  static SSL_CTX* const context = Callbacks::make_context();
  static const BIO_METHOD* const method = Callbacks::make_method();
  ssl_.reset(::SSL_new(context));
  require_tls(ssl_ != nullptr);
  BIO* channel = ::BIO_new(method);
  require_tls(channel != nullptr);
  ::BIO_set_data(channel, this);
  ::BIO_set_init(channel, 1);
  ::SSL_set_bio(ssl_.get(), channel, channel);
  if (is_connector) ::SSL_set_verify(ssl_.get(), SSL_VERIFY_PEER, nullptr);  // It trusts no certificate.
  is_connector ? ::SSL_set_connect_state(ssl_.get()) : ::SSL_set_accept_state(ssl_.get());
}

TlsSession::~TlsSession() = default;

bool TlsSession::shake_hands() {
  ::ERR_clear_error();
  const int result = ::SSL_do_handshake(ssl_.get());
  const bool waits = ::SSL_get_error(ssl_.get(), result) == SSL_ERROR_WANT_READ;
  const auto code = take_tls_error();
  const bool is_sent = flush();  // An alert too. A fresh socket has room for a whole handshake.
  if (result == 1 && is_sent && ::SSL_session_reused(ssl_.get()) == 1) return true;
  if (failure_) throw Error(*failure_);
  if (waits && is_sent && !has_ended_) return false;
  // The alert for a wrong key depends on OpenSSL's version.
  const int reason = ERR_GET_REASON(code);
  if (reason == SSL_R_BINDER_DOES_NOT_VERIFY || reason == SSL_R_TLSV1_ALERT_DECRYPT_ERROR ||
      reason == SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER) {
    throw input_error("its secret is not this process's, which comes from {}; give all one {}", secret_.source(),
                      secret_variable);
  }
  if (code == 0) throw running_error("it hung up during the handshake");
  throw running_error("the TLS handshake failed: {}", reason_of(code));
}

void TlsSession::read_ahead() { ::SSL_set_read_ahead(ssl_.get(), 1); }

std::size_t TlsSession::send(std::span<const iovec> parts) {
  if (encrypted_bytes_ == 0) {
    for (const iovec& part : parts) {
      std::span rest(static_cast<const std::byte*>(part.iov_base),
                     std::min(part.iov_len, tls_batch_bytes - encrypted_bytes_));
      encrypted_bytes_ += rest.size();
      while (!rest.empty()) {
        const auto piece = rest.first(std::min(rest.size(), record_bytes - gathered_.size()));
        rest = rest.subspan(piece.size());
        if (piece.size() == record_bytes) {
          encrypt(piece);
        } else {
          gathered_.insert(gathered_.end(), piece.begin(), piece.end());
          if (gathered_.size() == record_bytes) encrypt(gathered_);
        }
      }
    }
    if (!gathered_.empty()) encrypt(gathered_);
  }
  return flush() ? std::exchange(encrypted_bytes_, 0) : 0;
}

void TlsSession::encrypt(std::span<const std::byte> record) {
  const bool needs_key = ++records_ % records_per_key_ == 0;
  if ((needs_key && ::SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) != 1) ||
      ::SSL_write(ssl_.get(), record.data(), static_cast<int>(record.size())) <= 0) {
    throw running_error("cannot encrypt: {}", reason_of(take_tls_error()));
  }
  gathered_.clear();
}

bool TlsSession::flush() {
  const auto rest = std::span(ciphertext_).subspan(flushed_bytes_);
  const iovec part{rest.data(), rest.size()};
  if (!rest.empty()) flushed_bytes_ += send_some(socket_, {&part, 1});
  if (flushed_bytes_ < ciphertext_.size()) return false;
  ciphertext_.clear();
  flushed_bytes_ = 0;
  return true;
}

std::optional<std::size_t> TlsSession::receive(std::span<const iovec> parts) {
  std::size_t total = 0;
  ::ERR_clear_error();
  for (const iovec& part : parts) {
    for (std::size_t filled = 0; filled < part.iov_len;) {
      const auto wanted = static_cast<int>(std::min(part.iov_len - filled, record_bytes));
      const auto count = outcome_of_read(::SSL_read(ssl_.get(), static_cast<char*>(part.iov_base) + filled, wanted));
      if (!count || *count == 0) return total > 0 ? total : count;
      filled += *count;
      total += *count;
    }
  }
  return total;
}

std::optional<std::size_t> TlsSession::outcome_of_read(int result) {
  if (result > 0) return result;
  if (::SSL_get_error(ssl_.get(), result) != SSL_ERROR_WANT_READ) {
    throw running_error("what it sent was changed on the way (TLS: {})", reason_of(take_tls_error()));
  }
  if (failure_) throw Error(*failure_);
  return has_ended_ ? std::optional<std::size_t>(0) : std::nullopt;
}

}  // namespace paceline

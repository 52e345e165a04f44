#include "transport/secret.hpp"

#include <openssl/crypto.h>
#include <openssl/rand.h>
#include <openssl/sha.h>
#include <pwd.h>
#include <sys/stat.h>

#include <bit>
#include <cstdlib>

#include <fmt/ranges.h>

#include "transport/file.hpp"
#include "transport/openssl.hpp"

namespace paceline {
namespace {

namespace fs = std::filesystem;

// Whoever hears a handshake can try guesses on it at leisure.
constexpr std::size_t least_secret_bytes = 16;
constexpr std::size_t max_secret_bytes = 4096;

static_assert(sizeof(Secret::Key) == SHA256_DIGEST_LENGTH);

// A loop's thread may outlast main(), so OpenSSL must not clean up at exit.
void start_openssl() {
#ifdef PACELINE_PRIVATE_OPENSSL  // Our own copy would look for its settings where it was built.
  ::OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG | OPENSSL_INIT_NO_ATEXIT, nullptr);
#else
  ::OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
#endif
}

Error no_secret(const fs::path& path, std::string_view action) {
  return input_error("cannot {} {}: {}; give every process of the job one {} instead", action, path.string(),
                     errno_text(), secret_variable);
}

// Linking is atomic, on NFS too, so processes that start together agree on one secret and never see half of it.
void make_secret_file(const fs::path& path) {
  std::string draft = path.string() + ".XXXXXX";
  const File file(::mkstemp(draft.data()));
  const auto text = Secret::random_text() + "\n";
  const bool made = file && ::write(file.get(), text.data(), text.size()) == std::ssize(text) &&
                    ::fsync(file.get()) == 0 && (::link(draft.c_str(), path.c_str()) == 0 || errno == EEXIST);
  const Error failure = no_secret(path, "make");
  ::unlink(draft.c_str());
  if (!made) throw Error(failure);
}

}  // namespace

fs::path private_folder() {
  const char* home = std::getenv("HOME");
  if (home == nullptr || *home == '\0') {
    const passwd* user = ::getpwuid(::getuid());
    home = user != nullptr ? user->pw_dir : "/nonexistent";
  }
  auto folder = fs::path(home) / ".paceline";
  if (::mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST) throw no_secret(folder, "make");
  return folder;
}

Secret::Secret(std::string_view text, std::string source) : source_(std::move(source)) {
  constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
  constexpr std::string_view blanks = " \t\r\n";
  if (text.starts_with(byte_order_mark)) text.remove_prefix(byte_order_mark.size());
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(blanks)));
  text = text.substr(0, text.find_last_not_of(blanks) + 1);
  if (text.size() < least_secret_bytes || text.size() > max_secret_bytes) {
    throw input_error("the secret in {} must have {} to {} bytes", source_, least_secret_bytes, max_secret_bytes);
  }
  start_openssl();
  const auto* bytes = reinterpret_cast<const unsigned char*>(text.data());
  require_openssl(::SHA256(bytes, text.size(), key_.data()) != nullptr, "SHA-256");
}

Secret Secret::of_user() {
  const char* given = std::getenv(secret_variable);
  return of_user(given != nullptr ? given : "");
}

Secret Secret::of_user(std::string_view given) {
  if (!given.empty()) return {given, secret_variable};
  const auto path = private_folder() / "secret";
  if (::access(path.c_str(), F_OK) != 0) make_secret_file(path);
  const File file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  std::string text(2 * max_secret_bytes, '\0');
  const auto count = file && ::fstat(file.get(), &status) == 0 ? ::read(file.get(), text.data(), text.size()) : -1;
  if (count < 0) throw no_secret(path, "read");
  if ((status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    throw input_error("other users may read or change {0}; run chmod 600 {0}", path.string());
  }
  return {std::string_view(text).substr(0, static_cast<std::size_t>(count)), path.string()};
}

Secret::Key Secret::random_key() {
  start_openssl();
  Key key{};
  require_openssl(::RAND_bytes(key.data(), sizeof key) == 1, "random numbers");
  return key;
}

std::uint64_t Secret::random_number() { return std::bit_cast<std::array<std::uint64_t, 4>>(random_key())[0]; }

std::string Secret::random_text() { return fmt::format("{:02x}", fmt::join(random_key(), "")); }

}  // namespace paceline

#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <string>

namespace paceline {

constexpr const char* secret_variable = "PACELINE_SECRET";

/// ~/.paceline, which only its owner may enter. It is made if need be. Throws Error.
[[nodiscard]] std::filesystem::path private_folder();

/// The key that a job's peers prove that they know. It is never shown.
class Secret {
 public:
  using Key = std::array<unsigned char, 32>;

  /// Blanks and a byte-order mark around `text` do not count. `source` says where it came from. Throws Error if it is
  /// too short.
  Secret(std::string_view text, std::string source);
  /// From the environment, or else from the user's private file, which is made on first use. Throws Error.
  [[nodiscard]] static Secret of_user();
  /// The same, as if the variable held `given`.
  [[nodiscard]] static Secret of_user(std::string_view given);

  [[nodiscard]] static Key random_key();
  [[nodiscard]] static std::uint64_t random_number();
  /// The text of a new secret.
  [[nodiscard]] static std::string random_text();

  [[nodiscard]] const std::string& source() const { return source_; }
  [[nodiscard]] const Key& key() const { return key_; }

 private:
  Key key_{};
  std::string source_;
};

}  // namespace paceline

#pragma once

#include <array>
#include <cstddef>
#include <filesystem>
#include <string>

namespace paceline {

constexpr const char* secret_variable = "PACELINE_SECRET";

/// ~/.paceline, which only its owner may enter. It is made if need be. Throws Error.
[[nodiscard]] std::filesystem::path private_folder();

/// The key that a job's peers prove that they know. It is never shown.
class Secret {
 public:
  using Word = std::array<std::byte, 32>;
  /// What makes a proof good for one connection only.
  struct Occasion {
    std::array<Word, 2> challenges;  ///< The connector's, and the listener's.
    std::string listener;            ///< Its address, so that a proof cannot be passed on to another.
  };

  /// Blanks and a byte-order mark around `text` do not count. `source` says where it came from. Throws Error if it is
  /// too short.
  Secret(std::string_view text, std::string source);
  /// From the environment, or else from the user's private file, which is made on first use. Throws Error.
  [[nodiscard]] static Secret of_user();

  [[nodiscard]] static Word random_word();
  /// The text of a new secret.
  [[nodiscard]] static std::string random_text();

  [[nodiscard]] const std::string& source() const { return source_; }
  /// The two sides' proofs differ, so that neither can be played back as the other.
  [[nodiscard]] Word proof(bool of_connector, const Occasion& occasion) const;
  [[nodiscard]] bool accepts(const Word& claimed, bool of_connector, const Occasion& occasion) const;

 private:
  Word key_{};
  std::string source_;
};

}  // namespace paceline

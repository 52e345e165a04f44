#pragma once

#include "data/readers/layout.hpp"

namespace paceline::data {

/// What a model has to know of its data.
struct Schema {
  Layout layout;
  Normalisation normalisation;  ///< Of the values less their offsets.
  std::vector<std::string> classes;
};

/// Tells a sample from all others of its source, wherever it lies there: a hash of its values, of its label, and of how
/// many equal ones came before it.
using SampleId = std::uint64_t;

/// For all samples of a source. `hashes` are those of their values.
[[nodiscard]] std::vector<SampleId> ids_of(std::span<const std::uint64_t> hashes,
                                           std::span<const std::uint32_t> labels);

/// Enough of a source to see that it has only grown.
struct Fingerprint {
  std::uint64_t count = 0;
  std::uint64_t sum = 0;
  std::vector<SampleId> smallest;  ///< Rising; all of them, up to 16,384.

  Fingerprint() = default;
  explicit Fingerprint(std::span<const SampleId> ids);
  /// Throws Error, naming `origin`, if it finds that `ids` lack some of its samples.
  void require_within(std::span<const SampleId> ids, const std::string& origin) const;

  friend bool operator==(const Fingerprint&, const Fingerprint&) = default;
};

/// What makes a run's data the same data when it is read again. docs/reference/formats.md describes its text.
struct Record {
  Schema schema;
  Fingerprint train_source;  ///< If it is empty, only the schema is known.
  Fingerprint test_source;   ///< Empty if the test set was held out.
  double test_share = 0;
  double validation_share = 0;
  std::vector<SampleId> held_for_test;  ///< Rising, as is the next.
  std::vector<SampleId> held_for_validation;
  std::uint64_t copies_of_held = 0;  ///< Training samples with the values of a held-out one.
};

[[nodiscard]] std::string text_of(const Record& record);
/// Throws Error if it is damaged, or of a later version.
[[nodiscard]] Record record_of(std::string_view text);

}  // namespace paceline::data

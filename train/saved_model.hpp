#pragma once

#include <functional>

#include "data/readers/dataset.hpp"
#include "models/backend.hpp"
#include "models/safetensors.hpp"

namespace paceline::train {

/// What model.safetensors says besides its tensors; docs/reference/formats.md describes it.
[[nodiscard]] std::map<std::string, std::string> metadata_of(const std::string& model, const data::Schema& schema);

struct Prediction {
  std::uint32_t label = 0;
  float probability = 0;
  float loss = 0;  ///< If the sample has a label.
};

/// A trained model, from its file alone.
class SavedModel {
 public:
  /// Throws Error, naming the file.
  explicit SavedModel(const std::filesystem::path& path);

  [[nodiscard]] const data::Schema& schema() const { return schema_; }
  /// Calls `use` for each sample in turn. Throws Error if the model makes no finite number of one.
  void predict(models::Backend& backend, const data::Samples& samples,
               const std::function<void(std::size_t sample, Prediction)>& use) const;

 private:
  void read_metadata();

  models::ModelFile file_;
  data::Schema schema_;
  models::Architecture architecture_;
};

}  // namespace paceline::train

#pragma once

#include "data/batches.hpp"
#include "data/readers/columnar.hpp"
#include "data/readers/dataset.hpp"
#include "data/readers/split_file.hpp"

namespace paceline::data {

/// What `paceline batches` serves. The last three are for clients that draw no batches themselves.
struct ServiceSettings {
  std::string address;
  Settings data;
  std::size_t batch = 0;
  std::string batching;
  Augmentation augmentation;
  std::function<Split(const Dataset&)> make_split;
};

/// What libpaceline_arrow.so does. Methods throw Error.
class ArrowModule {
 public:
  [[nodiscard]] virtual std::unique_ptr<ColumnarFile> open(const Entry& file, const ColumnFilter& is_wanted) const = 0;
  /// load_dataset(), at the batch service that `settings.path` names. The values stay there.
  [[nodiscard]] virtual Dataset connect(const Settings& settings, const Record* record, const LogSink& log) const = 0;
  /// Serves until the process ends, on threads of its own. Returns the port.
  virtual int serve(ServiceSettings settings, const LogSink& log) const = 0;

 protected:
  ~ArrowModule() = default;
};

/// Throws Error, saying how to get the module that `purpose` needs.
[[nodiscard]] const ArrowModule& arrow_module(std::string_view purpose);

}  // namespace paceline::data

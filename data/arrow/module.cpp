// The entry of libpaceline_arrow.so.

#include "data/arrow/batch_service.hpp"
#include "data/arrow/table_file.hpp"

namespace paceline::data {
namespace {

class Module final : public ArrowModule {
 public:
  [[nodiscard]] std::unique_ptr<ColumnarFile> open(const Entry& file, const ColumnFilter& is_wanted) const override {
    return open_table_file(file, is_wanted);
  }
  [[nodiscard]] Dataset connect(const Settings& settings, const Record* record, const LogSink& log) const override {
    return open_at_service(settings, record, log);
  }
  int serve(ServiceSettings settings, const LogSink& log) const override {
    return start_batch_server(std::move(settings), log);
  }
};

}  // namespace
}  // namespace paceline::data

extern "C" const paceline::data::ArrowModule* paceline_arrow() {
  static const paceline::data::Module module;
  return &module;
}

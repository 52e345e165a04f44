#include "data/arrow/table_file.hpp"

#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <arrow/util/key_value_metadata.h>
#include <arrow/util/uri.h>
#include <parquet/arrow/reader.h>
#include <parquet/exception.h>

#include <algorithm>
#include <numeric>

#include <nlohmann/json.hpp>

#include "base/errors.hpp"
#include "data/arrow/columns.hpp"
#include "data/readers/separator.hpp"

namespace paceline::data {
namespace {

// That are decoded at a time.
constexpr std::int64_t parquet_rows = 1024;
// That are held as texts at a time, which take 8 MiB.
constexpr std::size_t block_cells = std::size_t{1} << 18;

// A file's record batches.
class RecordBatches {
 public:
  explicit RecordBatches(const Entry& entry) : name_(entry.name()) {
    const Columnar kind = columnar_kind(entry);
    const auto file = arrow::io::ReadableFile::Open(entry.path.string());
    if (!file.ok()) throw input_error("cannot read {}: {}", name_, file.status().message());
    auto options = arrow::ipc::IpcReadOptions::Defaults();
    options.use_threads = false;
    if (kind == Columnar::parquet) {
      open_parquet(*file);
    } else if (kind == Columnar::arrow_file) {
      indexed_ = intact(arrow::ipc::RecordBatchFileReader::Open(*file, options));
    } else {
      require_end_of_stream(**file);
      stream_ = intact(arrow::ipc::RecordBatchStreamReader::Open(*file, options));
    }
    schema_ = indexed_ ? indexed_->schema() : stream_->schema();
  }

  [[nodiscard]] const arrow::Schema& schema() const { return *schema_; }

  /// Null after the last.
  std::shared_ptr<arrow::RecordBatch> next() try {
    if (indexed_ && next_index_ == indexed_->num_record_batches()) return nullptr;
    auto batch = intact(indexed_ ? indexed_->ReadRecordBatch(next_index_++) : stream_->Next());
    if (batch) require_intact(batch->ValidateFull());
    rows_ += batch ? batch->num_rows() : 0;
    if (!batch && parquet_ && rows_ != parquet_->parquet_reader()->metadata()->num_rows())
      throw damaged("it lacks some of its rows");
    return batch;
  } catch (const parquet::ParquetException& error) {
    throw damaged(error.what());
  }

 private:
  [[nodiscard]] Error damaged(std::string_view cause) const {
    return input_error("{} is damaged, or is no Parquet or Arrow file: {}", name_, cause.substr(0, cause.find('\n')));
  }
  void require_intact(const arrow::Status& status) const {
    if (!status.ok()) throw damaged(status.message());
  }
  template <class Value>
  Value intact(arrow::Result<Value> result) const {
    require_intact(result.status());
    return std::move(result).ValueUnsafe();
  }

  void open_parquet(const std::shared_ptr<arrow::io::RandomAccessFile>& file) try {
    parquet::ReaderProperties pages;
    pages.enable_buffered_stream();
    pages.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties batches;
    batches.set_pre_buffer(false);  // It would keep every row group that it has read.
    batches.set_batch_size(parquet_rows);
    parquet::arrow::FileReaderBuilder builder;
    require_intact(builder.Open(file, pages));
    parquet_ = intact(builder.properties(batches)->Build());
    stream_ = intact(parquet_->GetRecordBatchReader());
  } catch (const parquet::ParquetException& error) {
    throw damaged(error.what());
  }

  // Arrow's reader takes a stream that stops between two batches for a whole one.
  void require_end_of_stream(arrow::io::RandomAccessFile& file) const {
    constexpr std::string_view marker("\xFF\xFF\xFF\xFF\0\0\0\0", 8);
    const auto size = intact(file.GetSize());
    if (size < std::ssize(marker) ||
        intact(file.ReadAt(size - std::ssize(marker), marker.size()))->ToString() != marker)
      throw damaged("its end is missing");
    require_intact(file.Seek(0));
  }

  std::string name_;
  std::unique_ptr<parquet::arrow::FileReader> parquet_;
  std::shared_ptr<arrow::RecordBatchReader> stream_;
  std::shared_ptr<arrow::ipc::RecordBatchFileReader> indexed_;
  std::shared_ptr<arrow::Schema> schema_;
  int next_index_ = 0;
  std::int64_t rows_ = 0;
};

// pandas stores its index last, but writes it first in CSV.
std::vector<int> order_of_fields(const arrow::Schema& schema) {
  std::vector<int> order(static_cast<std::size_t>(schema.num_fields()));
  std::iota(order.begin(), order.end(), 0);
  const auto text = schema.HasMetadata() ? schema.metadata()->Get("pandas").ValueOr("") : "";
  const auto pandas = nlohmann::json::parse(text, nullptr, false);
  if (!pandas.contains("index_columns")) return order;
  std::ranges::stable_partition(order, [&](int field) {
    const auto& index = pandas["index_columns"];
    return std::find(index.begin(), index.end(), schema.field(field)->name()) != index.end();
  });
  return order;
}

class TableFile final : public ColumnarFile {
 public:
  TableFile(const Entry& entry, const ColumnFilter& is_wanted) try
      : name_(entry.name()), batches_(entry), order_(order_of_fields(batches_.schema())) {
    const arrow::Schema& schema = batches_.schema();
    for (const int field : order_)
      fields_.emplace_back(schema.field(field)->name(), *schema.field(field)->type(), is_wanted);
    measure(entry);
    for (std::size_t at = 0; at < order_.size(); ++at) {
      if (names_.size() + fields_[at].width() > max_cells)
        throw input_error("{} has more than {} cells in a row", name_, max_cells);
      const auto& name = schema.field(order_[at])->name();
      fields_[at].add_names(name.starts_with("__index_level_") ? "" : name, names_);
    }
    width_ = names_.size();
    for (const auto& [key, value] : entry.partitions) {
      const auto name = arrow::util::UriUnescape(key);
      if (schema.GetFieldIndex(name) >= 0) continue;  // Some writers keep the column in the file too.
      names_.push_back(name);
      partitions_.push_back(value == "__HIVE_DEFAULT_PARTITION__" ? "" : arrow::util::UriUnescape(value));
    }
  } catch (const Columns::Fault& fault) {
    throw input_error("{}: {}", entry.name(), fault.what);
  }

  [[nodiscard]] const std::vector<std::string>& names() const override { return names_; }

  bool next(std::vector<std::string>& cells) override {
    if (taken_ == block_rows_ && !fill_block()) return false;
    const auto row = std::span(block_).subspan(taken_++ * width_, width_);
    cells.assign(std::move_iterator(row.begin()), std::move_iterator(row.end()));
    cells.insert(cells.end(), partitions_.begin(), partitions_.end());
    return true;
  }

 private:
  void measure(const Entry& entry) {
    RecordBatches ahead(entry);
    for (bool is_known = false; !is_known;) {
      const auto batch = ahead.next();
      if (!batch) return;
      is_known = true;
      for (std::size_t at = 0; at < order_.size(); ++at) is_known &= fields_[at].measure(*batch->column(order_[at]));
    }
  }

  bool fill_block() try {
    rows_before_ += std::exchange(block_rows_, 0);
    taken_ = 0;
    while (!batch_ || next_row_ == batch_->num_rows()) {
      batch_.reset();
      batch_ = batches_.next();
      next_row_ = 0;
      if (!batch_) return false;
    }
    block_rows_ = std::min(1 + block_cells / (width_ + 1), static_cast<std::size_t>(batch_->num_rows() - next_row_));
    block_.assign(block_rows_ * width_, {});
    std::vector<Columns::Place> places;
    places.reserve(block_rows_);
    for (std::size_t row = 0; row < block_rows_; ++row) places.push_back({next_row_++, row * width_});
    for (std::size_t at = 0; at < order_.size(); ++at) {
      fields_[at].fill(*batch_->column(order_[at]), places, block_);
      for (const auto width = fields_[at].width(); auto& place : places) place.cell += width;
    }
    return true;
  } catch (const Columns::Fault& fault) {
    throw input_error("{}, row {}: {}", name_, rows_before_ + fault.cell / std::max<std::size_t>(width_, 1) + 1,
                      fault.what);
  }

  std::string name_;
  RecordBatches batches_;
  std::vector<int> order_;
  std::vector<Columns> fields_;  // In that order.
  std::vector<std::string> names_;
  std::vector<std::string> partitions_;
  std::size_t width_ = 0;  // Without those.

  std::shared_ptr<arrow::RecordBatch> batch_;
  std::int64_t next_row_ = 0;
  std::vector<std::string> block_;
  std::size_t block_rows_ = 0;
  std::size_t taken_ = 0;
  std::size_t rows_before_ = 0;
};

}  // namespace

std::unique_ptr<ColumnarFile> open_table_file(const Entry& file, const ColumnFilter& is_wanted) {
  return std::make_unique<TableFile>(file, is_wanted);
}

}  // namespace paceline::data

// What the batch service streams.

#include <arrow/array.h>
#include <arrow/record_batch.h>
#include <arrow/util/key_value_metadata.h>
#include <xxhash.h>

#include <numeric>

#include "base/errors.hpp"
#include "data/arrow/batch_service.hpp"
#include "data/readers/text.hpp"

namespace paceline::data {
namespace {

// A message of gRPC ends at 2 GiB.
constexpr std::size_t max_batch_bytes = std::size_t{1} << 30;
constexpr std::size_t piece_bytes = std::size_t{16} << 20;

std::shared_ptr<arrow::Field> values_column(const Values& values) {
  const auto type = values.are_floats ? arrow::float32() : arrow::uint8();
  return arrow::field("values", arrow::fixed_size_list(type, static_cast<std::int32_t>(values.shape.count())), false);
}

std::shared_ptr<arrow::Array> values_array(const Samples& from, const Draw& draw, Augmentation augmentation) {
  std::vector<std::uint8_t> bytes(draw.samples.size() * from.values.row_bytes());
  from.fetch(draw.samples);
  gather(from, draw, augmentation, std::as_writable_bytes(std::span(bytes)));
  const auto type = values_column(from.values)->type();
  const auto count = static_cast<std::int64_t>(draw.samples.size() * from.values.shape.count());
  const auto flat =
      arrow::ArrayData::Make(type->field(0)->type(), count, {nullptr, arrow::Buffer::FromVector(std::move(bytes))}, 0);
  return std::make_shared<arrow::FixedSizeListArray>(type, std::ssize(draw.samples), arrow::MakeArray(flat));
}

std::shared_ptr<arrow::Array> numbers_array(const Draw& draw, const Part& by_sample) {
  std::vector<std::int64_t> numbers;
  numbers.reserve(draw.samples.size());
  for (const auto sample : draw.samples) numbers.push_back(by_sample[sample]);
  return std::make_shared<arrow::Int64Array>(std::ssize(draw.samples), arrow::Buffer::FromVector(std::move(numbers)));
}

// It ends when `next` gives no columns.
class Generated final : public arrow::RecordBatchReader {
 public:
  Generated(std::shared_ptr<arrow::Schema> schema, std::function<arrow::ArrayVector()> next)
      : schema_(std::move(schema)), next_(std::move(next)) {}

  [[nodiscard]] std::shared_ptr<arrow::Schema> schema() const override { return schema_; }
  arrow::Status ReadNext(std::shared_ptr<arrow::RecordBatch>* batch) override {
    const auto columns = next_();
    *batch = columns.empty() ? nullptr : arrow::RecordBatch::Make(schema_, columns.front()->length(), columns);
    return arrow::Status::OK();
  }

 private:
  std::shared_ptr<arrow::Schema> schema_;
  std::function<arrow::ArrayVector()> next_;
};

std::uint64_t number_of(const Json& ticket, const char* key, std::uint64_t usual, std::uint64_t least,
                        std::uint64_t most) {
  const Json value = ticket.value(key, Json(usual));
  if (value.is_number_unsigned() && value >= least && value <= most) return value;
  throw input_error("the ticket's {} must be a whole number from {} to {}", key, least, most);
}

const Samples& set_of(const Json& ticket, const Dataset& dataset) {
  constexpr std::array keys{"set", "place", "workers", "batch", "drawn", "batches"};
  if (!ticket.is_object()) throw input_error("a ticket is a JSON object, such as {{\"place\": 0, \"workers\": 2}}");
  for (const auto& item : ticket.items()) {
    if (std::ranges::count(keys, item.key()) == 0) throw input_error("a ticket has no key {}", cited(item.key()));
  }
  for (const auto& [name, set] : dataset_sets) {
    if (ticket.value("set", Json("train")) != name) continue;
    if ((dataset.*set).size() == 0) throw input_error("the service has no {} set; give it data.validation", name);
    return dataset.*set;
  }
  throw input_error("the ticket's set must be train, validation or test");
}

std::shared_ptr<arrow::Schema> batch_schema(const ServiceSettings& settings, const Dataset& dataset, const Split& split,
                                            const Samples& set) {
  const auto [height, width, channels] = set.values.shape;
  const auto& strata = split.strata.of;
  const auto id = fmt::format("{} {} {} {} {} {} {:x}", dataset.id, split.sharding, split.seed, settings.batching,
                              settings.augmentation.crop, settings.augmentation.flip,
                              XXH3_64bits(strata.data(), std::span(strata).size_bytes()));
  const Json description{
      {"id", id},
      {"samples", set.size()},
      {"classes", dataset.schema.classes},
      {"shape", set.values.shape.is_image() ? Json{height, width, channels} : Json::array({channels})},
      {"factors", dataset.schema.normalisation.factors()},
      {"shifts", dataset.schema.normalisation.shifts()}};
  return arrow::schema(
      {arrow::field("sample", arrow::int64(), false), arrow::field("label", arrow::int64(), false),
       values_column(set.values)},
      arrow::key_value_metadata({"paceline"}, {description.dump(-1, ' ', false, Json::error_handler_t::replace)}));
}

}  // namespace

std::shared_ptr<arrow::RecordBatchReader> row_stream(std::shared_ptr<const Samples> from, Part rows) {
  for (auto& row : rows) {
    const auto found = std::ranges::lower_bound(from->rows, row);
    if (found == from->rows.end() || *found != row) throw input_error("that set has no row {}", row);
    row = static_cast<std::uint32_t>(found - from->rows.begin());
  }
  const auto next = [from, samples = std::move(rows), sent = std::size_t{0}]() mutable -> arrow::ArrayVector {
    const auto piece = std::span(samples).subspan(sent).first(
        std::min(samples.size() - sent, 1 + piece_bytes / from->values.row_bytes()));
    if (piece.empty()) return {};
    sent += piece.size();
    return {values_array(*from, {{piece.begin(), piece.end()}}, {})};
  };
  return std::make_shared<Generated>(arrow::schema({values_column(from->values)}), next);
}

std::shared_ptr<arrow::RecordBatchReader> batch_stream(const ServiceSettings& settings, const Dataset& dataset,
                                                       const Split& split, const Json& ticket) {
  constexpr std::uint64_t very_many = std::uint64_t{1} << 53;
  const Samples& set = set_of(ticket, dataset);
  const bool trains = &set == &dataset.train;
  const auto workers = number_of(ticket, "workers", 1, 1, trains ? set.size() : max_samples);
  const auto place = number_of(ticket, "place", 0, 0, workers - 1);
  const auto batch = number_of(ticket, "batch", settings.batch, 1, max_batch_bytes / (set.values.row_bytes() + 16));
  const auto drawn = number_of(ticket, "drawn", 0, 0, very_many);
  const auto batches = number_of(ticket, "batches", (set.size() - 1) / (workers * batch) + 1, 0, very_many);

  // The other sets go once, in order, and each worker has a run of them.
  std::function<Draw()> draw = [first = place * set.size() / workers + drawn, end = (place + 1) * set.size() / workers,
                                batch]() mutable {
    Part samples(std::min(batch, end - std::min(first, end)));
    std::iota(samples.begin(), samples.end(), static_cast<std::uint32_t>(first));
    first += batch;
    return Draw{std::move(samples)};
  };
  if (trains && batches > 0) {
    if (settings.batching == "loss-aware")
      throw input_error("the service's data.batches is loss-aware, which only `paceline train` can follow");
    const std::shared_ptr sampler = sampler_called(settings.batching, set, dataset.schema.normalisation,
                                                   split.strata.of, std::move(split.parts_for(workers)[place]),
                                                   {split.seed, static_cast<std::uint32_t>(place), drawn});
    draw = [sampler, batch] { return sampler->next(batch); };
  }
  const auto next = [&set, draw, augmentation = trains ? settings.augmentation : Augmentation(),
                     left = batches]() mutable -> arrow::ArrayVector {
    const Draw own = left == 0 ? Draw() : draw();
    if (own.samples.empty()) return {};
    --left;
    return {numbers_array(own, set.rows), numbers_array(own, set.labels), values_array(set, own, augmentation)};
  };
  return std::make_shared<Generated>(batch_schema(settings, dataset, split, set), next);
}

}  // namespace paceline::data

#include "data/arrow/columns.hpp"

#include <arrow/array.h>
#include <arrow/compute/cast.h>
#include <arrow/extension_type.h>

#include <algorithm>

#include <fmt/format.h>

#include "data/readers/separator.hpp"
#include "data/readers/text.hpp"

// NOLINTBEGIN(misc-no-recursion): max_nesting bounds it.
namespace paceline::data {
namespace {

constexpr int max_nesting = 16;
// The fields of pyspark.ml.linalg.VectorUDT.
constexpr std::string_view spark_vector = "type size indices values ";
constexpr int size_field = 1;
constexpr int indices_field = 2;
constexpr int values_field = 3;

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): no temporary comes here.
const arrow::DataType& stored(const arrow::DataType& type) {
  return type.id() == arrow::Type::EXTENSION ? *static_cast<const arrow::ExtensionType&>(type).storage_type() : type;
}

const arrow::Array& stored(const arrow::Array& array) {
  return array.type_id() == arrow::Type::EXTENSION ? *static_cast<const arrow::ExtensionArray&>(array).storage()
                                                   : array;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

bool holds_lists(const arrow::DataType& type) {
  return type.id() == arrow::Type::LIST || type.id() == arrow::Type::LARGE_LIST ||
         type.id() == arrow::Type::FIXED_SIZE_LIST;
}

struct List {
  const arrow::Array& values;
  std::int64_t first = 0;
  std::int64_t length = 0;
};

List list_at(const arrow::Array& array, std::int64_t index) {
  const auto of = [index](const auto& lists) {
    return List{*lists.values(), lists.value_offset(index), lists.value_length(index)};
  };
  if (array.type_id() == arrow::Type::LIST) return of(static_cast<const arrow::ListArray&>(array));
  if (array.type_id() == arrow::Type::LARGE_LIST) return of(static_cast<const arrow::LargeListArray&>(array));
  return of(static_cast<const arrow::FixedSizeListArray&>(array));
}

bool is_spark_vector(const arrow::DataType& type) {
  std::string names;
  for (const auto& field : type.fields()) names += field->name() + ' ';
  return names == spark_vector && type.num_fields() == values_field + 1 &&
         type.field(size_field)->type()->id() == arrow::Type::INT32 &&
         holds_lists(*type.field(indices_field)->type()) && holds_lists(*type.field(values_field)->type()) &&
         type.field(indices_field)->type()->field(0)->type()->id() == arrow::Type::INT32;
}

// A dense vector has no size.
std::int64_t vector_length(const arrow::StructArray& vectors, std::int64_t index) {
  const auto& sizes = static_cast<const arrow::Int32Array&>(*vectors.field(size_field));
  return sizes.IsValid(index) ? sizes.Value(index) : list_at(*vectors.field(values_field), index).length;
}

// As pandas writes it.
std::string_view shortest_time(std::string_view text) {
  if (const auto point = text.find('.'); point != text.npos && text.find_last_not_of('0') == point)
    text = text.substr(0, point);
  return text.ends_with(" 00:00:00") ? text.substr(0, text.find(' ')) : text;
}

}  // namespace

Columns::Columns(std::string name, const arrow::DataType& type, const ColumnFilter& is_wanted, int depth)
    : name_(std::move(name)) {
  const arrow::DataType& own = stored(type);
  const bool is_plain =
      own.num_fields() == 0 && !arrow::is_binary(own.id()) && arrow::compute::CanCast(own, *arrow::utf8());
  if (depth > max_nesting) throw Fault{0, fmt::format("column {} is nested too deeply", cited(name_))};
  if (!is_plain && !is_wanted(name_)) {
    kind_ = Kind::skipped;
  } else if (holds_lists(own)) {
    kind_ = Kind::list;
    parts_.emplace_back(name_, *own.field(0)->type(), [](const std::string& /*name*/) { return true; }, depth + 1);
  } else if (own.id() == arrow::Type::STRUCT && is_spark_vector(own)) {
    kind_ = Kind::spark_vector;
    parts_.emplace_back(name_, *arrow::float64(), is_wanted, depth + 1);
  } else if (own.id() == arrow::Type::STRUCT) {
    kind_ = Kind::fields;
    for (const auto& field : own.fields()) {
      parts_.emplace_back(name_ + '.' + field->name(), *field->type(), is_wanted, depth + 1).suffix_ = field->name();
    }
  }
}

bool Columns::measure(const arrow::Array& outer) {
  const arrow::Array& array = stored(outer);
  if (kind_ == Kind::text || kind_ == Kind::skipped) return true;
  if (kind_ == Kind::fields) {
    bool is_known = true;
    for (int field = 0; field < array.num_fields(); ++field) {
      const auto values = static_cast<const arrow::StructArray&>(array).GetFlattenedField(field);
      is_known &= values.ok() && parts_[static_cast<std::size_t>(field)].measure(**values);
    }
    return is_known;
  }
  for (std::int64_t index = 0; index < array.length(); ++index) {
    if (array.IsNull(index)) continue;
    const bool is_list = kind_ == Kind::list;
    const auto length =
        is_list ? list_at(array, index).length : vector_length(static_cast<const arrow::StructArray&>(array), index);
    length_ = length_.value_or(static_cast<std::size_t>(length));
    if (!is_list) return true;
    if (const List list = list_at(array, index); parts_.front().measure(*list.values.Slice(list.first, list.length)))
      return true;
  }
  return false;
}

// Just past max_cells if it is more.
std::size_t Columns::width() const {
  if (kind_ != Kind::fields && !length_) return 1;
  std::size_t width = 0;
  for (const Columns& part : parts_) width += part.width();
  return std::min(width * std::min(length_.value_or(1), max_cells + 1), max_cells + 1);
}

void Columns::add_names(const std::string& prefix, std::vector<std::string>& names) const {
  if (kind_ == Kind::fields) {
    for (const Columns& part : parts_) part.add_names(prefix + '.' + part.suffix_, names);
  } else if (length_) {
    for (std::size_t at = 0; at < *length_; ++at) parts_.front().add_names(fmt::format("{}[{}]", prefix, at), names);
  } else {
    names.push_back(prefix);
  }
}

void Columns::require_length(std::int64_t length, Place place) const {
  if (static_cast<std::size_t>(length) == length_) return;
  throw Fault{place.cell,
              fmt::format("column {} has {} values, but an earlier row has {}; pad them, or name the column in "
                          "data.ignore",
                          cited(name_), length, length_.value_or(0))};
}

void Columns::fill(const arrow::Array& outer, std::vector<Place> places, std::span<std::string> cells) const {
  const arrow::Array& array = stored(outer);
  std::erase_if(places, [&](Place place) { return array.IsNull(place.index); });
  if (places.empty() || kind_ == Kind::skipped) return;
  if (kind_ == Kind::text) return fill_texts(array, places, cells);
  if (kind_ == Kind::spark_vector) return fill_vectors(static_cast<const arrow::StructArray&>(array), places, cells);
  if (kind_ == Kind::fields) {
    for (int field = 0; const Columns& part : parts_) {
      part.fill(*static_cast<const arrow::StructArray&>(array).field(field++), places, cells);
      for (const auto width = part.width(); Place & place : places) place.cell += width;
    }
    return;
  }
  std::vector<Place> inner;
  const auto width = parts_.front().width();
  for (const Place place : places) {
    const List list = list_at(array, place.index);
    require_length(list.length, place);
    for (std::int64_t at = 0; at < list.length; ++at)
      inner.push_back({list.first + at, place.cell + static_cast<std::size_t>(at) * width});
  }
  parts_.front().fill(list_at(array, places.front().index).values, std::move(inner), cells);
}

void Columns::fill_vectors(const arrow::StructArray& array, std::span<const Place> places,
                           std::span<std::string> cells) const {
  std::vector<Place> inner;
  for (const Place place : places) {
    const auto length = vector_length(array, place.index);
    require_length(length, place);
    const bool is_sparse = array.field(size_field)->IsValid(place.index);
    const List values = list_at(*array.field(values_field), place.index);
    const List indices = list_at(*array.field(indices_field), place.index);
    std::ranges::fill(cells.subspan(place.cell, static_cast<std::size_t>(length)), "0");
    for (std::int64_t at = 0; at < values.length; ++at) {
      std::int64_t index = is_sparse ? -1 : at;
      if (is_sparse && at < indices.length)
        index = static_cast<const arrow::Int32Array&>(indices.values).Value(indices.first + at);
      if (index < 0 || index >= length)
        throw Fault{place.cell, fmt::format("column {} has a damaged sparse vector", cited(name_))};
      inner.push_back({values.first + at, place.cell + static_cast<std::size_t>(index)});
    }
  }
  parts_.front().fill(list_at(*array.field(values_field), places.front().index).values, std::move(inner), cells);
}

// Arrow writes a float with the fewest digits that give it back, as those who write CSV do.
void Columns::fill_texts(const arrow::Array& array, std::span<const Place> places, std::span<std::string> cells) const {
  const auto first = places.front().index;
  auto data = array.data()->Slice(first, places.back().index + 1 - first);
  const bool is_time = array.type_id() == arrow::Type::TIMESTAMP;
  // In UTC, since the host may have no time zones.
  if (is_time) data->type = arrow::timestamp(static_cast<const arrow::TimestampType&>(*array.type()).unit());
  const auto cast = arrow::compute::Cast(*arrow::MakeArray(data), arrow::large_utf8());
  if (!cast.ok()) {
    throw Fault{places.front().cell,
                fmt::format("column {} holds {}, which is neither numbers nor texts; name it in data.ignore",
                            cited(name_), array.type()->name())};
  }
  const auto& texts = static_cast<const arrow::LargeStringArray&>(**cast);
  for (const auto [index, cell] : places) {
    if (texts.IsNull(index - first)) continue;
    cells[cell] = is_time ? shortest_time(texts.GetView(index - first)) : texts.GetView(index - first);
  }
}

}  // namespace paceline::data
// NOLINTEND(misc-no-recursion)

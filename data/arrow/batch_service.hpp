#pragma once

#include <arrow/flight/types.h>

#include <nlohmann/json.hpp>

#include "data/readers/arrow_module.hpp"

/// The batch service keeps nothing of its clients: each request says all that it needs. So a service that was started
/// again answers as the last one did. docs/reference/batches.md has the tickets that are for users.
///
/// A trainer's requests are in MessagePack. The action `open` has its settings and its run's record, and returns a
/// Dataset without values, and an id. `strata` and `subclasses` take that id, and so does a ticket with `rows`. An id
/// that the service lacks is a KeyError, after which the client opens the data again.
namespace paceline::data {

using Json = nlohmann::json;

/// Of the trainer's requests.
constexpr int batch_protocol = 1;

/// The name and the member of each set.
constexpr std::array<std::pair<const char*, Samples Dataset::*>, 3> dataset_sets{
    {{"train", &Dataset::train}, {"validation", &Dataset::validation}, {"test", &Dataset::test}}};

[[nodiscard]] inline Json packed(std::span<const std::uint32_t> numbers) {
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(numbers.data());
  return Json::binary({bytes, bytes + numbers.size_bytes()});
}

[[nodiscard]] inline Part unpacked(const Json& json) {
  const auto& bytes = json.get_binary();
  Part numbers(bytes.size() / sizeof(std::uint32_t));
  std::copy_n(bytes.begin(), std::span(numbers).size_bytes(), reinterpret_cast<std::uint8_t*>(numbers.data()));
  return numbers;
}

[[nodiscard]] inline std::string message_of(const Json& json) {
  std::string bytes;
  Json::to_msgpack(json, bytes);
  return bytes;
}

// batch_client.cpp
[[nodiscard]] Dataset open_at_service(const Settings& settings, const Record* record, const LogSink& log);
// batch_server.cpp
int start_batch_server(ServiceSettings settings, const LogSink& log);

// batch_streams.cpp. Both borrow what they are given, and throw Error.
/// The values of these rows of a source, in pieces.
[[nodiscard]] std::shared_ptr<arrow::RecordBatchReader> row_stream(std::shared_ptr<const Samples> from, Part rows);
/// The batches that a user's ticket asks for.
[[nodiscard]] std::shared_ptr<arrow::RecordBatchReader> batch_stream(const ServiceSettings& settings,
                                                                     const Dataset& dataset, const Split& split,
                                                                     const Json& ticket);

}  // namespace paceline::data

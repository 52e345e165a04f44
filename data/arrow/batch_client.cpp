// A trainer's side of the batch service.

#include <arrow/array.h>
#include <arrow/flight/client.h>
#include <arrow/record_batch.h>

#include <cstring>
#include <mutex>
#include <thread>

#include "base/errors.hpp"
#include "data/arrow/batch_service.hpp"
#include "data/readers/text.hpp"
#include "transport/address.hpp"
#include "transport/credentials.hpp"

namespace paceline::data {
namespace {

namespace flight = arrow::flight;
using Time = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// It doubles each time that it passes, since an answer may be large or take long to find.
constexpr Seconds first_deadline{10};
constexpr std::chrono::milliseconds retry_pause{100};

bool has_code(const arrow::Status& status, flight::FlightStatusCode code) {
  const auto detail = flight::FlightStatusDetail::UnwrapStatus(status);
  return detail && detail->code() == code;
}

// Flight adds what gRPC knows of the call.
std::string cause_of(const arrow::Status& status) {
  std::string_view text = status.message();
  for (const char* addition : {". gRPC client debug context", ". Detail:"}) text = text.substr(0, text.find(addition));
  constexpr std::string_view introduction = "with message: ";
  if (const auto at = text.find(introduction); at != std::string_view::npos)
    text.remove_prefix(at + introduction.size());
  return std::string(text);
}

// One data set at one service. Any thread.
class Connection {
 public:
  Connection(const Settings& settings, const Record* record)
      : name_(settings.path.string()), patience_(settings.patience), secret_(Secret::of_user()) {
    const Address address = Address::parse(name_.substr(name_.find("://") + 3));
    const auto location = flight::Location::Parse("grpc+tls://" + address.text());
    if (address.port == 0 || !location.ok()) throw input_error("{} is no grpc://HOST:PORT", name_);
    location_ = *location;
    options_.tls_root_certs = root_certificate(secret_);
    options_.override_hostname = certified_name;
    options_.generic_options.emplace_back("grpc.enable_http_proxy", 0);
    const auto& [layout, ignored, kept, follows, needs_labels] = settings.wishes;
    opening_ = {
        {"protocol", batch_protocol},
        {"label", layout.label},
        {"ignore", ignored},
        {"keep", kept},
        {"shape", layout.shape ? Json{layout.shape->height, layout.shape->width, layout.shape->channels} : Json()},
        {"test_share", settings.test_share},
        {"validation_share", settings.validation_share},
        {"record", record != nullptr ? Json(text_of(*record)) : Json()}};
  }

  Json open(const LogSink& log) {
    Json description;
    persist(patience_.at_start, patience_.log ? patience_.log : log,
            [&](const auto& call) { return try_action(call, "open", opening_, description); });
    id_ = description.at("id");
    opening_["record"] = description.at("record");
    return description;
  }

  Part numbers_from(const std::string& action, Json request) {
    request.update({{"protocol", batch_protocol}, {"id", id_}});
    Json answer;
    persist(patience_.later, patience_.log,
            [&](const auto& call) { return try_action(call, action, request, answer); });
    return unpacked(answer);
  }

  void read(std::size_t set, std::span<const std::uint32_t> rows, std::span<std::byte> to) {
    const flight::Ticket ticket(message_of({{"id", id_}, {"set", set}, {"rows", packed(rows)}}));
    persist(patience_.later, patience_.log, [&](const auto& call) { return try_read(call, ticket, to); });
  }

 private:
  struct Call {
    std::shared_ptr<flight::FlightClient> client;
    flight::FlightCallOptions options;
  };

  static arrow::Status try_action(const Call& call, const std::string& type, const Json& request, Json& answer) {
    ARROW_ASSIGN_OR_RAISE(const auto results,
                          call.client->DoAction(call.options, {type, arrow::Buffer::FromString(message_of(request))}));
    std::string bytes;
    while (true) {
      ARROW_ASSIGN_OR_RAISE(const auto piece, results->Next());
      if (!piece) break;
      bytes += std::string_view(*piece->body);
    }
    answer = Json::from_msgpack(bytes);
    return {};
  }

  static arrow::Status try_read(const Call& call, const flight::Ticket& ticket, std::span<std::byte> to) {
    ARROW_ASSIGN_OR_RAISE(const auto stream, call.client->DoGet(call.options, ticket));
    while (true) {
      ARROW_ASSIGN_OR_RAISE(const auto piece, stream->Next());
      if (!piece.data) return to.empty() ? arrow::Status() : arrow::Status::IOError("its answer was cut short");
      ARROW_RETURN_NOT_OK(piece.data->Validate());
      const auto& values = *piece.data->column_data(0)->child_data.at(0);
      const auto bytes = static_cast<std::size_t>(values.length * values.type->byte_width());
      if (bytes > to.size()) return arrow::Status::Invalid("its answer is too long");
      std::memcpy(to.data(), values.buffers.at(1)->data(), bytes);
      to = to.subspan(bytes);
    }
  }

  // A new client looks the host's name up again, and has no backoff to sit out.
  std::shared_ptr<flight::FlightClient> client_after(const std::shared_ptr<flight::FlightClient>& failed) {
    const std::scoped_lock lock(mutex_);
    if (client_ != failed) return client_;
    auto made = flight::FlightClient::Connect(location_, options_);
    if (!made.ok()) throw input_error("cannot connect to {}: {}", name_, cause_of(made.status()));
    return client_ = std::move(made).ValueUnsafe();
  }

  arrow::Status try_reopening(const Call& call) const {
    Json description;
    ARROW_RETURN_NOT_OK(try_action(call, "open", opening_, description));
    if (description.at("id") == id_) return {};
    throw input_error("the data at {} has changed since the job started; resume the job", name_);
  }

  void persist(Seconds patience, const LogSink& log, const std::function<arrow::Status(const Call&)>& attempt) {
    const auto end = Time::now() + patience;
    Call call;
    call.options.headers = {{"authorization", authorization(secret_)}};
    Seconds deadline = first_deadline;
    for (bool has_warned = false;; std::this_thread::sleep_for(retry_pause)) {
      call.client = client_after(call.client);
      call.options.timeout = std::clamp<Seconds>(end - Time::now(), Seconds(1), deadline);
      auto status = attempt(call);
      if (status.IsKeyError()) {
        status = try_reopening(call);
        if (status.ok()) status = attempt(call);
      }
      if (status.ok()) return;
      if (status.IsInvalid()) throw input_error("{} says: {}", name_, cause_of(status));
      if (lower(cause_of(status)).find("certificate") != std::string::npos) {
        throw input_error("the secret of the batch service at {} is not this process's, which is from {}", name_,
                          secret_.source());
      }
      if (Time::now() >= end) {
        throw running_error(
            "the batch service at {} has not answered for {:g} s ({}); see that `paceline batches` runs there", name_,
            patience.count(), cause_of(status));
      }
      if (has_code(status, flight::FlightStatusCode::TimedOut)) deadline *= 2;
      if (log && !std::exchange(has_warned, true)) {
        log(Severity::warning,
            fmt::format("the batch service at {} does not answer; waiting for up to {:g} s", name_, patience.count()));
      }
    }
  }

  std::string name_;
  Settings::Patience patience_;
  Secret secret_;
  flight::Location location_;
  flight::FlightClientOptions options_ = flight::FlightClientOptions::Defaults();
  Json opening_;
  std::string id_;
  std::mutex mutex_;
  std::shared_ptr<flight::FlightClient> client_;
};

class ServedSet final : public RemoteValues {
 public:
  ServedSet(std::shared_ptr<Connection> connection, std::size_t set) : connection_(std::move(connection)), set_(set) {}

  void read(std::span<const std::uint32_t> rows, std::span<std::byte> to) override {
    connection_->read(set_, rows, to);
  }
  Part find_strata(std::string_view sharding, std::size_t clusters, std::uint64_t seed) override {
    return connection_->numbers_from("strata", {{"sharding", sharding}, {"clusters", clusters}, {"seed", seed}});
  }
  Part find_subclasses(const Part& part, std::uint64_t seed) override {
    return connection_->numbers_from("subclasses", {{"part", packed(part)}, {"seed", seed}});
  }

 private:
  std::shared_ptr<Connection> connection_;
  std::size_t set_;
};

}  // namespace

Dataset open_at_service(const Settings& settings, const Record* record, const LogSink& log) {
  if (!settings.test.empty())
    throw input_error("data.test belongs in the batch service's job file, and not in this one");
  if (settings.wishes.layout.is_version_1 || (record != nullptr && record->train_source.count == 0))
    throw input_error("this run is too old to have a record of its data; resume it once from the files themselves");
  const auto connection = std::make_shared<Connection>(settings, record);
  const Json description = connection->open(log);
  for (const Json& note : description.at("notes")) log(note.at(0), note.at(1).get<std::string>());
  Dataset dataset{record_of(description.at("record").get<std::string>())};
  dataset.source_rows = description.at("source_rows");
  dataset.id = description.at("id");
  for (std::size_t at = 0; const auto& [name, set] : dataset_sets) {
    const Json& own = description.at(name);
    const Json& shape = own.at("shape");
    dataset.*set = {
        {{}, {shape.at(0), shape.at(1), shape.at(2)}, own.at("floats"), std::make_shared<ServedSet>(connection, at++)},
        unpacked(own.at("rows")),
        unpacked(own.at("labels"))};
  }
  return dataset;
}

}  // namespace paceline::data

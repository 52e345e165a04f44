// The batch service's Flight server.

#include <arrow/buffer.h>
#include <arrow/flight/server.h>
#include <arrow/flight/server_middleware.h>

#include <deque>
#include <mutex>

#include "base/errors.hpp"
#include "data/arrow/batch_service.hpp"
#include "data/strata.hpp"
#include "transport/address.hpp"
#include "transport/credentials.hpp"

namespace paceline::data {
namespace {

namespace flight = arrow::flight;

// Each holds some tens of bytes for each sample. One that is dropped is opened again when a job needs it.
constexpr std::size_t max_open_datasets = 8;
constexpr std::size_t result_piece_bytes = std::size_t{1} << 20;

class SecretCheck final : public flight::ServerMiddlewareFactory {
 public:
  explicit SecretCheck(Secret secret) : secret_(std::move(secret)) {}

  arrow::Status StartCall(const flight::CallInfo& /*call*/, const flight::ServerCallContext& context,
                          std::shared_ptr<flight::ServerMiddleware>* /*middleware*/) override {
    const auto header = context.incoming_headers().find("authorization");
    if (header != context.incoming_headers().end() && is_authorized(secret_, header->second)) return {};
    return flight::MakeFlightError(flight::FlightStatusCode::Unauthenticated,
                                   "the batch service needs the token of the job's secret");
  }

 private:
  Secret secret_;
};

struct UnknownData {};

template <class Work>
arrow::Status answering(Work work) try {
  work();
  return {};
} catch (const UnknownData&) {
  return arrow::Status::KeyError("that data is not open");
} catch (const std::exception& error) {
  return arrow::Status::Invalid(error.what());
}

class BatchServer final : public flight::FlightServerBase {
 public:
  BatchServer(ServiceSettings settings, const LogSink& log)
      : settings_(std::move(settings)), own_(load_dataset(settings_.data, log)), split_(settings_.make_split(own_)) {
    log(Severity::info, fmt::format("it holds {} samples for training and {} for testing, of {} each",
                                    own_.train.size(), own_.test.size(), own_.train.values.shape.text()));
  }

  arrow::Status DoGet(const flight::ServerCallContext& /*context*/, const flight::Ticket& ticket,
                      std::unique_ptr<flight::FlightDataStream>* stream) override {
    return answering([&] {
      const bool is_trainers = !ticket.ticket.empty() && (ticket.ticket.front() & 0xF0) == 0x80;  // A MessagePack map.
      *stream = std::make_unique<flight::RecordBatchStream>(
          is_trainers ? rows_of(Json::from_msgpack(ticket.ticket))
                      : batch_stream(settings_, own_, split_, Json::parse(ticket.ticket, nullptr, false)));
    });
  }

  arrow::Status DoAction(const flight::ServerCallContext& /*context*/, const flight::Action& action,
                         std::unique_ptr<flight::ResultStream>* results) override {
    return answering([&] {
      const auto answer = act(action.type, action.body ? action.body->ToString() : "");
      std::vector<flight::Result> pieces;
      for (std::size_t at = 0; at < answer.size(); at += result_piece_bytes)
        pieces.emplace_back(arrow::Buffer::FromString(answer.substr(at, result_piece_bytes)));
      *results = std::make_unique<flight::SimpleResultStream>(std::move(pieces));
    });
  }

 private:
  struct Opened {
    std::string request;
    Dataset dataset;
    std::vector<Note> notes;
  };

  std::string act(const std::string& type, const std::string& body) {
    const Json request = Json::from_msgpack(body, true, false);
    if (!request.is_object() || request.value("protocol", Json()) != batch_protocol)
      throw input_error("the batch service is of another release of Paceline");
    if (type == "open") return message_of(description_of(*open(body, request)));
    const auto opened = find(request);
    const Dataset& dataset = opened->dataset;
    const auto& normalisation = dataset.schema.normalisation;
    if (type == "strata" && reads_values(request.at("sharding").get<std::string>())) {
      return message_of(packed(find_strata(request.at("sharding").get<std::string>(), dataset.train, normalisation,
                                           request.at("clusters"), request.at("seed"))
                                   .of));
    }
    Part part = unpacked(request.at("part"));
    if (type != "subclasses" || part.empty() || std::ranges::max(part) >= dataset.train.size())
      throw input_error("the batch service has no such action");
    return message_of(packed(find_subclasses(dataset.train, normalisation, std::move(part), request.at("seed"))));
  }

  // How the data is read is the job's to say, but for what it leaves open.
  [[nodiscard]] Settings settings_for(const Json& request) const {
    Settings settings = settings_.data;
    const auto take = [&](const char* key, auto& value) {
      const auto given = request.at(key).get<std::remove_reference_t<decltype(value)>>();
      if (!given.empty()) value = given;
    };
    take("label", settings.wishes.layout.label);
    take("ignore", settings.wishes.ignored);
    take("keep", settings.wishes.kept);
    if (const Json& shape = request.at("shape"); !shape.is_null())
      settings.wishes.layout.shape = Shape{shape.at(0), shape.at(1), shape.at(2)};
    settings.test_share = request.at("test_share");
    settings.validation_share = request.at("validation_share");
    return settings;
  }

  // A job's workers all ask at once, and the first does the work.
  std::shared_ptr<const Opened> open(const std::string& body, const Json& request) {
    const std::scoped_lock one_at_a_time(opening_);
    const auto is_it = [&](const auto& opened) { return opened->request == body; };
    if (const auto found = std::ranges::find_if(opened_, is_it); found != opened_.end()) return *found;
    const auto opened = std::make_shared<Opened>(Opened{body});
    const LogSink log = [&](Severity severity, std::string_view text) {
      opened->notes.push_back({severity, std::string(text)});
    };
    const Json& record = request.at("record");
    opened->dataset = record.is_null() ? load_dataset(settings_for(request), log)
                                       : load_dataset(settings_for(request), record_of(record.get<std::string>()), log);
    const std::scoped_lock lock(mutex_);
    if (opened_.size() == max_open_datasets) opened_.pop_front();
    return opened_.emplace_back(opened);
  }

  std::shared_ptr<const Opened> find(const Json& request) {
    const auto id = request.at("id").get<std::string>();
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(opened_, id, [](const auto& opened) { return opened->dataset.id; });
    if (found == opened_.end()) throw UnknownData();
    return *found;
  }

  static Json description_of(const Opened& opened) {
    const Dataset& dataset = opened.dataset;
    Json description{{"id", dataset.id},
                     {"record", text_of(dataset)},
                     {"source_rows", dataset.source_rows},
                     {"notes", Json::array()}};
    for (const auto& [severity, text] : opened.notes) description["notes"].push_back({severity, text});
    for (const auto& [name, set] : dataset_sets) {
      const auto& [values, rows, labels] = dataset.*set;
      description[name] = {{"shape", {values.shape.height, values.shape.width, values.shape.channels}},
                           {"floats", values.are_floats},
                           {"rows", packed(rows)},
                           {"labels", packed(labels)}};
    }
    return description;
  }

  std::shared_ptr<arrow::RecordBatchReader> rows_of(const Json& request) {
    const auto opened = find(request);
    const Samples& set = opened->dataset.*dataset_sets.at(request.at("set")).second;
    return row_stream({opened, &set}, unpacked(request.at("rows")));
  }

  const ServiceSettings settings_;
  const Dataset own_;  // For users' tickets.
  const Split split_;
  std::mutex opening_;
  std::mutex mutex_;
  std::deque<std::shared_ptr<const Opened>> opened_;  // It changes under both locks.
};

}  // namespace

int start_batch_server(ServiceSettings settings, const LogSink& log) {
  const Address address = Address::parse(settings.address);
  const Secret secret = Secret::of_user();
  const auto location = flight::Location::Parse("grpc+tls://" + address.text());
  if (!location.ok()) throw input_error("cannot listen on {}: that is no HOST:PORT", settings.address);
  flight::FlightServerOptions options(*location);
  const auto [certificate, key] = server_certificate(secret);
  options.tls_certificates = {{certificate, key}};
  options.middleware = {{"secret", std::make_shared<SecretCheck>(secret)}};
  auto server = std::make_unique<BatchServer>(std::move(settings), log);
  if (const auto status = server->Init(options); !status.ok())
    throw input_error("cannot listen on {}: {}", address.text(), status.message());
  return server.release()->port();
}

}  // namespace paceline::data

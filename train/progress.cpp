#include "train/progress.hpp"

#include <utility>

#include <nlohmann/json.hpp>

#include "base/errors.hpp"

namespace paceline::models {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Score, loss, correct, samples)

}  // namespace paceline::models

namespace paceline::train {

using Json = nlohmann::json;

// With defaults, since an older checkpoint lacks the later fields.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Metrics, epoch, samples, train_seconds, train_loss, test_loss,
                                                test_accuracy, validation_loss, objective, clocks)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Setbacks, shards_lost, coordinators_lost, samples_redone, longest_stall_seconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Tally, train, train_seconds, worker_seconds, wait_seconds, bytes_pushed,
                                                staleness_max, workers_lost, pushes_dropped, data_wait_seconds,
                                                setbacks, sent_encrypted, sent_in_clear)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Switch, epoch, mode, reason)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Progress, model, optimizer, last, total, switches, losses, validated_at,
                                                has_outer_rule, workload, parts)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Share, place, parts)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(WorkerStatus, since, test, validation, tested, planned, held, is_sound, stops, saves,
                                   failure, has_saved, lost, lost_counted)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(JobStatus, planned, is_dealt, is_sound, stops, saves, failure, ranks, has_saved,
                                   lost_counted)

namespace {

// What all workers see alike is counted from one of them.
void add(Tally& total, const Tally& one, bool keeps_time) {
  total.train += one.train;
  total.worker_seconds += one.train_seconds;
  total.wait_seconds += one.wait_seconds;
  total.data_wait_seconds += one.data_wait_seconds;
  total.bytes_pushed += one.bytes_pushed;
  total.pushes_dropped += one.pushes_dropped;
  total.staleness_max = std::max(total.staleness_max, one.staleness_max);
  total.setbacks.raise_to(one.setbacks);
  total.sent_encrypted |= one.sent_encrypted;
  total.sent_in_clear |= one.sent_in_clear;
  if (keeps_time) total.train_seconds += one.train_seconds;
}

// A worker that is lost leaves a gap, or has the others count the shares differently.
bool cover_all(const std::vector<Share>& shares) {
  bool covered = !shares.empty();
  for (std::size_t place = 0; place < shares.size(); ++place) covered &= shares[place] == Share{place, shares.size()};
  return covered;
}

}  // namespace

std::string text_of(const WorkerStatus& status) {
  Json json = status;
  if (status.progress) json["progress"] = *status.progress;
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

JobStatus job_status_of(const std::vector<std::string>& statuses) {
  JobStatus all;
  models::Score test;
  models::Score validation;
  std::vector<Share> shares;
  std::vector<Share> held;
  std::uint32_t lost = 0;
  for (std::uint32_t rank = 0; rank < statuses.size(); ++rank) {
    if (statuses[rank].empty()) continue;
    all.ranks.push_back(rank);
    const auto json = Json::parse(statuses[rank]);
    const auto status = json.get<WorkerStatus>();
    const bool is_first = !all.progress && json.contains("progress");
    if (is_first) all.progress = json["progress"].get<Progress>();
    if (all.progress) add(all.progress->total, status.since, is_first);
    test += status.test;
    validation += status.validation;
    all.planned = std::max(all.planned, status.planned);
    if (status.tested.parts > 0) shares.push_back(status.tested);
    held.push_back(status.held);
    all.is_sound |= status.is_sound;
    all.stops |= status.stops;
    all.saves |= status.saves;
    all.failure = std::max(all.failure, status.failure);
    all.has_saved |= status.has_saved;
    lost = std::max(lost, status.lost);
    all.lost_counted = std::max(all.lost_counted, status.lost_counted);
  }
  if (all.progress && lost > all.lost_counted) {
    all.progress->total.workers_lost += lost - std::exchange(all.lost_counted, lost);
  }
  if (!all.progress || !all.progress->has_outer_rule) all.ranks.clear();
  all.is_dealt = cover_all(held);
  const bool covered = cover_all(shares);
  if (covered && test.samples > 0) all.test = test;
  if (covered && validation.samples > 0) all.validation = validation;
  return all;
}

std::string text_of(const JobStatus& all) {
  Json json = all;
  if (all.progress) json["progress"] = *all.progress;
  if (all.test) json["test"] = *all.test;
  if (all.validation) json["validation"] = *all.validation;
  return json.dump();
}

JobStatus job_status_in(const std::string& text) {
  const auto json = Json::parse(text);
  auto all = json.get<JobStatus>();
  if (json.contains("progress")) all.progress = json["progress"].get<Progress>();
  if (json.contains("test")) all.test = json["test"].get<models::Score>();
  if (json.contains("validation")) all.validation = json["validation"].get<models::Score>();
  return all;
}

std::string text_of(const Progress& progress) { return Json(progress).dump(); }

Progress progress_of(const std::string& text) {
  try {
    const auto json = Json::parse(text);
    (void)json.at("model");
    return json.get<Progress>();
  } catch (const Json::exception&) {
    throw input_error("it was not written by paceline train");
  }
}

}  // namespace paceline::train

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
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Tally, train, train_seconds, worker_seconds, wait_seconds, bytes_pushed,
                                                staleness_max, workers_lost, pushes_dropped, data_wait_seconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Switch, epoch, mode, reason)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Progress, model, optimizer, last, total, switches, losses, validated_at,
                                                has_outer_rule, workload, parts)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Share, place, parts)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Brief, since, test, validation, tested, planned, held, is_sound, stops, saves,
                                   failure, has_saved, lost, lost_counted)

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
  if (keeps_time) total.train_seconds += one.train_seconds;
}

// A worker that is lost leaves a gap, or has the others count the shares differently.
bool cover_all(const std::vector<Share>& shares) {
  bool covered = !shares.empty();
  for (std::size_t place = 0; place < shares.size(); ++place) covered &= shares[place] == Share{place, shares.size()};
  return covered;
}

}  // namespace

std::string text_of(const Brief& brief) {
  Json json = brief;
  if (brief.progress) json["progress"] = *brief.progress;
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Meeting meeting_of(const std::vector<std::string>& briefs) {
  Meeting meeting;
  models::Score test;
  models::Score validation;
  std::vector<Share> shares;
  std::vector<Share> held;
  std::uint32_t lost = 0;
  for (std::uint32_t rank = 0; rank < briefs.size(); ++rank) {
    if (briefs[rank].empty()) continue;
    meeting.ranks.push_back(rank);
    const auto json = Json::parse(briefs[rank]);
    const auto brief = json.get<Brief>();
    const bool is_first = !meeting.progress && json.contains("progress");
    if (is_first) meeting.progress = json["progress"].get<Progress>();
    if (meeting.progress) add(meeting.progress->total, brief.since, is_first);
    test += brief.test;
    validation += brief.validation;
    meeting.planned = std::max(meeting.planned, brief.planned);
    if (brief.tested.parts > 0) shares.push_back(brief.tested);
    held.push_back(brief.held);
    meeting.is_sound |= brief.is_sound;
    meeting.stops |= brief.stops;
    meeting.saves |= brief.saves;
    meeting.failure = std::max(meeting.failure, brief.failure);
    meeting.has_saved |= brief.has_saved;
    lost = std::max(lost, brief.lost);
    meeting.lost_counted = std::max(meeting.lost_counted, brief.lost_counted);
  }
  if (meeting.progress && lost > meeting.lost_counted) {
    meeting.progress->total.workers_lost += lost - std::exchange(meeting.lost_counted, lost);
  }
  meeting.is_dealt = cover_all(held);
  const bool covered = cover_all(shares);
  if (covered && test.samples > 0) meeting.test = test;
  if (covered && validation.samples > 0) meeting.validation = validation;
  return meeting;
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

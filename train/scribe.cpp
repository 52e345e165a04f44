#include "train/scribe.hpp"

#include <utility>

#include <fmt/format.h>
#include <paceline/error.hpp>

namespace paceline::train {

void Scribe::take_office(const Metrics& last) {
  if (!std::exchange(in_office_, true)) folder_.rewind_metrics(last);
}

bool Scribe::checkpoint_is_due() {
  if (writing_.valid() && writing_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
  finish_checkpoint();
  const std::chrono::duration<double> interval(job_.checkpoint.every_seconds);
  return interval.count() > 0 && Time::now() - saved_at_ >= interval;
}

void Scribe::start_checkpoint(Snapshot snapshot, Progress progress) {
  finish_checkpoint();
  saved_at_ = Time::now();
  snapshot_ = std::move(snapshot);
  writing_ = std::async(std::launch::async, save_checkpoint, folder_, std::ref(snapshot_), std::move(progress),
                        static_cast<std::size_t>(job_.checkpoint.keep));
}

bool Scribe::finish_checkpoint() {
  if (!writing_.valid()) return false;
  try {
    writing_.get();
    return true;
  } catch (const Error& error) {
    log_(Severity::warning, fmt::format("{}; the earlier checkpoints are unharmed", error.what()));
    return false;
  }
}

}  // namespace paceline::train

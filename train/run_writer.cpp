#include "train/run_writer.hpp"

#include <utility>

#include <fmt/format.h>
#include <paceline/error.hpp>

namespace paceline::train {

void RunWriter::become_leader(const Metrics& last) {
  if (!std::exchange(is_leader_, true)) folder_.rewind_metrics(last);
}

bool RunWriter::checkpoint_is_due() {
  if (writing_.valid() && writing_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
  finish_with_warning();
  const std::chrono::duration<double> interval(job_.checkpoint.every_seconds);
  return interval.count() > 0 && Time::now() - saved_at_ >= interval;
}

void RunWriter::start_checkpoint(Snapshot snapshot, Progress progress) {
  finish_with_warning();
  saved_at_ = Time::now();
  snapshot_ = std::move(snapshot);
  writing_ = std::async(std::launch::async, save_checkpoint, folder_, std::ref(snapshot_), std::move(progress),
                        std::cref(record_), static_cast<std::size_t>(job_.checkpoint.keep));
}

std::string RunWriter::finish_checkpoint() {
  try {
    if (writing_.valid()) writing_.get();
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

// Training can go on without it.
void RunWriter::finish_with_warning() {
  const auto failure = finish_checkpoint();
  if (!failure.empty()) log_(Severity::warning, fmt::format("{}; the earlier checkpoints are unharmed", failure));
}

}  // namespace paceline::train

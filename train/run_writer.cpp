#include "train/run_writer.hpp"

#include <utility>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/thread_pool.hpp>
#include <boost/asio/use_future.hpp>
#include <fmt/format.h>
#include <paceline/checkpoint.hpp>
#include <paceline/run_on.hpp>

namespace paceline::train {
namespace {

boost::asio::awaitable<std::string> stream_checkpoint(RunFolder folder, Pin pin, std::vector<std::string> texts,
                                                      std::size_t keep) {
  boost::asio::thread_pool files(1);
  const auto samples = samples_of(pin.outline());
  try {
    const auto file = co_await run_on(files, [&] { return prepare_checkpoint(folder, samples); });
    auto saving = pin.save(file, false, texts);
    co_await std::move(saving);
    co_await run_on(files, [&] { remove_old_checkpoints(folder, samples, keep); });
    co_return "";
  } catch (const Error& error) {
    co_return error.what();
  }
}

}  // namespace

void RunWriter::become_leader(const Metrics& last) {
  if (!std::exchange(is_leader_, true)) folder_.rewind_metrics(last);
}

bool RunWriter::checkpoint_is_due() {
  if (writing_.valid() && writing_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
  finish_checkpoint();
  const std::chrono::duration<double> interval(job_.checkpoint.every_seconds);
  return interval.count() > 0 && Time::now() - saved_at_ >= interval;
}

// In place of the workers' states.
std::vector<std::string> RunWriter::texts_of(const Progress& progress) const {
  return record_.empty() ? std::vector{text_of(progress)} : std::vector{text_of(progress), record_};
}

void RunWriter::start_checkpoint(const boost::asio::any_io_executor& loop, Pin pin, const Progress& progress) {
  saved_at_ = Time::now();
  writing_ =
      boost::asio::co_spawn(loop, stream_checkpoint(folder_, std::move(pin), texts_of(progress), job_.checkpoint.keep),
                            boost::asio::use_future);
}

void RunWriter::finish_checkpoint() {
  if (const auto failure = writing_.valid() ? writing_.get() : ""; !failure.empty()) warn_of_failure(failure);
}

void RunWriter::write_checkpoint(Snapshot& snapshot, const Progress& progress) {
  finish_checkpoint();
  std::erase_if(snapshot.tables, [](const auto& table) { return table.first != table_name; });
  snapshot.workers = texts_of(progress);
  paceline::write_checkpoint(prepare_checkpoint(folder_, samples_of(snapshot)), snapshot);
  remove_old_checkpoints(folder_, samples_of(snapshot), job_.checkpoint.keep);
}

void RunWriter::warn_of_failure(std::string_view cause) const {
  log_(Severity::warning, fmt::format("{}; the earlier checkpoints are unharmed", cause));
}

}  // namespace paceline::train

#include "train/run_folder.hpp"

#include <fstream>

#include <fmt/chrono.h>
#include <nlohmann/json.hpp>

#include "base/errors.hpp"
#include "train/job/job_file.hpp"

namespace paceline::train {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr int format_version = 1;
constexpr std::array run_files{"job.toml", "processes.json", "metrics.jsonl", "summary.json", "model.safetensors"};

Error write_error(const fs::path& path) { return running_error("cannot write {}: {}", path.string(), errno_text()); }

Json json_of(const Metrics& metrics) {
  return {
      {"epoch", metrics.epoch},           {"samples", metrics.samples},     {"train_seconds", metrics.train_seconds},
      {"train_loss", metrics.train_loss}, {"test_loss", metrics.test_loss}, {"test_accuracy", metrics.test_accuracy}};
}

}  // namespace

// Making events/ is the one atomic step, so two runs that start at once never share a folder.
bool RunFolder::claim() const {
  std::error_code error;
  fs::create_directories(path_, error);
  const auto present = [&](const char* name) { return fs::exists(path_ / name, error); };
  const bool claimed =
      !error && std::ranges::none_of(run_files, present) && fs::create_directory(path_ / "events", error);
  if (error)
    throw input_error("cannot make the run folder {}: {}; choose another with --out", path_.string(), error.message());
  return claimed;
}

RunFolder RunFolder::create(const fs::path& wanted, const Job& job) {
  const auto name = fmt::format("runs/{:%Y%m%d-%H%M%S}-{}-{}", fmt::localtime(std::time(nullptr)), job.model.name,
                                job.consistency.mode);
  RunFolder folder(wanted.empty() ? fs::path(name) : wanted);
  for (int attempt = 2; !folder.claim(); ++attempt) {
    if (!wanted.empty()) {
      throw input_error(
          "--out {}: it holds files of an earlier run, which are never overwritten; choose another folder",
          wanted.string());
    }
    folder = RunFolder(fmt::format("{}-{}", name, attempt));
  }
  folder.replace("job.toml", [&](std::ostream& file) { file << job_text(job); });
  return folder;
}

fs::path RunFolder::event_log(std::string_view role, std::uint32_t rank) const {
  return path_ / "events" / fmt::format("{}-{}.jsonl", role, rank);
}

void RunFolder::replace(std::string_view name, const std::function<void(std::ostream&)>& write) const {
  const auto draft = path_ / fmt::format(".{}.part", name);
  std::ofstream file(draft, std::ios::binary);
  write(file);
  file.close();
  if (!file || std::rename(draft.c_str(), (path_ / name).c_str()) != 0) throw write_error(path_ / name);
}

void RunFolder::write_processes(std::span<const ProcessEntry> processes) const {
  Json list = Json::array();
  for (const auto& [role, rank, host, pid, address] : processes) {
    list.push_back({{"role", role}, {"rank", rank}, {"host", host}, {"pid", pid}, {"address", address}});
  }
  replace("processes.json",
          [&](std::ostream& file) { file << list.dump(2, ' ', false, Json::error_handler_t::replace) << '\n'; });
}

void RunFolder::append_metrics(const Metrics& metrics) const {
  const auto path = path_ / "metrics.jsonl";
  std::ofstream file(path, std::ios::app);
  if (!(file << json_of(metrics).dump() << '\n').flush()) throw write_error(path);
}

void RunFolder::write_model(std::span<const models::SavedTensor> tensors,
                            std::map<std::string, std::string> metadata) const {
  replace("model.safetensors", [&](std::ostream& file) { models::write_safetensors(file, tensors, metadata); });
}

void RunFolder::write_summary(const Summary& summary) const {
  Json json{{"version", format_version}};
  json.update(json_of(summary.last));
  json.update({{"samples_per_second", summary.last.samples_per_second()},
               {"transport", summary.transport},
               {"device", summary.device},
               {"staleness_max", summary.staleness_max},
               {"wait_fraction", summary.wait_fraction},
               {"bytes_pushed", summary.bytes_pushed},
               {"workers_lost", summary.workers_lost}});
  replace("summary.json", [&](std::ostream& file) { file << json.dump(2) << '\n'; });
}

}  // namespace paceline::train

#include "train/run_folder.hpp"

#include <fstream>
#include <sstream>

#include <fmt/chrono.h>
#include <nlohmann/json.hpp>

#include "base/errors.hpp"
#include "train/job/job_file.hpp"
#include "train/problem.hpp"

namespace paceline::train {
namespace {

namespace fs = std::filesystem;
using OrderedJson = nlohmann::ordered_json;

constexpr int format_version = 1;
constexpr std::array run_files{"job.toml",    "processes.json", "metrics.jsonl", "summary.json", "model.safetensors",
                               "checkpoints", "split.csv",      "users.txt",     "items.txt",    "words.txt",
                               "topics.txt",  "features.txt",   "report.html",   "trace.json",   "data.json"};

std::tm local_time() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  ::localtime_r(&now, &parts);
  return parts;
}

OrderedJson json_of(const Metrics& metrics) {
  OrderedJson json{
      {"epoch", metrics.epoch},           {"samples", metrics.samples},     {"train_seconds", metrics.train_seconds},
      {"train_loss", metrics.train_loss}, {"test_loss", metrics.test_loss}, {"test_accuracy", metrics.test_accuracy}};
  if (metrics.validation_loss >= 0) json["validation_loss"] = metrics.validation_loss;
  if (metrics.objective < 0) return json;
  json.update({{"objective", metrics.objective}, {"clocks", metrics.clocks}, {"test_accuracy", nullptr}});
  if (metrics.test_loss < 0) json["test_loss"] = nullptr;
  return json;
}

}  // namespace

// Making events/ is the one atomic step, so two runs that start at once never share a folder.
bool RunFolder::claim() const {
  std::error_code error;
  fs::create_directories(path_, error);
  const auto present = [&](const char* name) { return fs::exists(path_ / name, error); };
  const bool claimed =
      !error && std::ranges::none_of(run_files, present) && fs::create_directory(path_ / "events", error);
  if (error) {
    throw input_error("cannot make the run folder {}: {}; choose another with --out", path_.string(), error.message());
  }
  return claimed;
}

RunFolder RunFolder::create(const fs::path& wanted, const Job& job) {
  const auto name = fmt::format("runs/{:%Y%m%d-%H%M%S}-{}-{}", local_time(), job.model.name,
                                job.stages.empty() ? job.consistency.mode : "stages");
  RunFolder folder(wanted.empty() ? fs::path(name) : wanted);
  for (int attempt = 2; !folder.claim(); ++attempt) {
    if (!wanted.empty()) {
      throw input_error(
          "--out {}: it holds files of an earlier run, which are never overwritten; choose another folder, or add "
          "--resume",
          wanted.string());
    }
    folder = RunFolder(fmt::format("{}-{}", name, attempt));
  }
  replace_file(folder.job_file(), [&](std::ostream& file) { file << job_text(job); });
  return folder;
}

RunFolder RunFolder::existing(const fs::path& path) {
  RunFolder folder(path);
  std::error_code counts_as_absent;
  for (const char* part : {"job.toml", "events"}) {
    if (!fs::exists(path / part, counts_as_absent)) {
      throw input_error("there is no run in {}: it has no {}", path.string(), part);
    }
  }
  return folder;
}

void RunFolder::reopen(const Job& job) const {
  for (const char* outdated : {"summary.json", "processes.json"}) fs::remove(path_ / outdated);
  replace_file(job_file(), [&](std::ostream& file) { file << job_text(job); });
}

bool RunFolder::is_finished() const {
  std::error_code counts_as_absent;
  return fs::exists(path_ / "summary.json", counts_as_absent);
}

void RunFolder::write_record(const data::Record& record) const {
  replace_file(path_ / "data.json", [&](std::ostream& file) { file << text_of(record) << '\n'; });
}

std::optional<data::Record> RunFolder::read_record() const {
  const auto path = path_ / "data.json";
  std::error_code counts_as_absent;
  if (!fs::exists(path, counts_as_absent)) return std::nullopt;
  std::ostringstream text;
  if (!(text << std::ifstream(path).rdbuf())) throw input_error("cannot read {}: {}", path.string(), errno_text());
  return blaming(path.string(), [&] { return data::record_of(text.str()); });
}

// A leader that was frozen and evicted may wake here. If it had opened the file, the next leader has replaced that.
void RunFolder::append_metrics(const Metrics& metrics) const {
  const auto path = path_ / "metrics.jsonl";
  std::ofstream file(path, std::ios::app);
  std::ifstream before(path);
  std::string last;
  for (std::string line; std::getline(before, line);) last.swap(line);
  if (const auto json = OrderedJson::parse(last, nullptr, false);
      json.contains("samples") && json["samples"] >= metrics.samples)
    return;
  if (!(file << json_of(metrics).dump() << '\n').flush()) throw write_error(path);
}

void RunFolder::rewind_metrics(const Metrics& last) const {
  std::ifstream before(path_ / "metrics.jsonl");
  if (!before && last.samples == 0) return;
  replace_file(path_ / "metrics.jsonl", [&](std::ostream& file) {
    for (std::string line; std::getline(before, line);) {
      const auto json = OrderedJson::parse(line, nullptr, false);  // A full disk may have cut the last one short.
      if (json.contains("samples") && json["samples"] < last.samples) file << line << '\n';
    }
    if (last.samples > 0) file << json_of(last).dump() << '\n';
  });
}

void RunFolder::write_model(std::span<const models::SavedTensor> tensors,
                            std::map<std::string, std::string> metadata) const {
  replace_file(model_file(), [&](std::ostream& file) { models::write_safetensors(file, tensors, metadata); });
}

void RunFolder::write_summary(const Summary& summary) const {
  OrderedJson json{{"version", format_version}};
  json.update(json_of(summary.last));
  json.update(
      {{"samples_per_second", summary.last.samples_per_second()},
       {"transport", summary.transport},
       {"encrypted", summary.encrypted},
       {"device", summary.device},
       {"gpu_path", summary.gpu_path},
       {"staleness_max", summary.staleness_max},
       {"wait_fraction", summary.wait_fraction},
       {"data_wait_fraction", summary.data_wait_fraction},
       {"bytes_pushed", summary.bytes_pushed},
       {"workers_lost", summary.workers_lost},
       {"shards_lost", summary.setbacks.shards_lost},
       {"coordinators_lost", summary.setbacks.coordinators_lost},
       {"samples_redone", summary.setbacks.samples_redone},
       {"longest_stall_seconds", summary.setbacks.longest_stall_seconds},
       {"pushes_dropped", summary.pushes_dropped},
       {"switched_at_epoch", summary.switches.empty() ? OrderedJson() : OrderedJson(summary.switches.front().epoch)},
       {"switch_reason", summary.switches.empty() ? OrderedJson() : OrderedJson(summary.switches.front().reason)},
       {"switches", OrderedJson::array()}});
  for (const auto& [epoch, mode, reason] : summary.switches) {
    json["switches"].push_back({{"epoch", epoch}, {"mode", mode}, {"reason", reason}});
  }
  replace_file(path_ / "summary.json", [&](std::ostream& file) { file << json.dump(2) << '\n'; });
}

}  // namespace paceline::train

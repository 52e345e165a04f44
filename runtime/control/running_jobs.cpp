// A coordinator in a run folder, and the way from the folder to it. docs/reference/formats.md describes the files.

#include <unistd.h>

#include <fstream>
#include <set>

#include <nlohmann/json.hpp>

#include "base/files.hpp"
#include "report/report.hpp"
#include "runtime/control/coordinator.hpp"
#include "runtime/control/status_client.hpp"
#include "transport/interfaces.hpp"

namespace paceline {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr int coordinator_file_version = 1;
constexpr std::string_view file_prefix = "coordinator-";

void write_json(const fs::path& file, const Json& value) {
  replace_file(
      file, [&](std::ostream& text) { text << value.dump(2, ' ', false, Json::error_handler_t::replace) << '\n'; },
      Sync::none);
}

// Tells where a coordinator listens, for as long as this lives. Several jobs may share a folder.
class CoordinatorFile {
 public:
  CoordinatorFile(const Options& options, const std::string& listening)
      : file_(options.run_folder /
              fmt::format("{}{}-{}.json", file_prefix, host_name(), Address::parse(listening).port)) {
    const Json entry{{"version", coordinator_file_version},
                     {"host", host_name()},
                     {"pid", ::getpid()},
                     {"address", listening},
                     {"job", options.job}};
    write_json(file_, entry);
  }
  CoordinatorFile(const CoordinatorFile&) = delete;
  CoordinatorFile& operator=(const CoordinatorFile&) = delete;
  ~CoordinatorFile() {
    std::error_code gone_already;
    fs::remove(file_, gone_already);
  }

 private:
  fs::path file_;
};

void list_processes(const fs::path& file, const Status& status) {
  Json list = Json::array();
  const Status::Process& coordinator = status.processes.front();
  // Nobody can dial "every address", but a role in the same process may have one that others reach.
  auto listening = Address::parse(coordinator.address);
  for (const auto& [kind, rank, host, pid, address, progress, has_left] : status.processes) {
    list.push_back({{"role", to_string(kind)}, {"rank", rank}, {"host", host}, {"pid", pid}, {"address", address}});
    if (listening.is_wildcard() && host == coordinator.host && pid == coordinator.pid)
      listening.host = Address::parse(address).host;
  }
  list.front().update({{"address", listening.text()}, {"job", status.job}});
  write_json(file, list);
}

bool has(const fs::path& run, const char* name) {
  std::error_code counts_as_absent;
  return fs::exists(run / name, counts_as_absent);
}

Error finished(const fs::path& run) { return input_error("the run in {} has finished", run.string()); }

// Of a run of `paceline train`.
fs::path process_list(const fs::path& run) {
  if (has(run, "summary.json")) throw finished(run);
  if (!has(run, "processes.json")) throw running_error("the run in {} has not started", run.string());
  return run / "processes.json";
}

// The file is a coordinator's own, or a list that starts with one. A running job answers at once, so nothing waits.
Options aimed_by(const fs::path& file, Options options) {
  std::string host;
  try {
    const Json all = Json::parse(std::ifstream(file));
    const Json& entry = all.is_array() ? all.at(0) : all;
    if (entry.value("version", coordinator_file_version) != coordinator_file_version) {
      throw input_error("{} was written by another release of Paceline", file.string());
    }
    entry.at("host").get_to(host);
    entry.at("address").get_to(options.coordinator);
    entry.at("job").get_to(options.job);
  } catch (const Json::exception&) {
    throw input_error("{} names no coordinator", file.string());
  }
  Address address = Address::parse(options.coordinator);
  if (address.is_wildcard()) address.host = host == host_name() ? "127.0.0.1" : host;
  if (host != host_name() && address.is_numeric() && is_loopback(address.host)) {
    throw input_error(
        "that job runs on {} and listens on loopback; start it with cluster.interface, or in Python with "
        "interface, to let others in",
        host);
  }
  options.coordinator = address.text();
  options.timeouts.join = {};
  return options;
}

std::set<fs::path> coordinator_files(const fs::path& run) {
  std::set<fs::path> files;
  std::error_code counts_as_empty;
  for (const auto& entry : fs::directory_iterator(run, counts_as_empty)) {
    if (entry.path().filename().string().starts_with(file_prefix) && entry.path().extension() == ".json") {
      files.insert(entry.path());
    }
  }
  return files;
}

// A coordinator that was killed has left its file behind.
awaitable<std::vector<std::string>> status_in(fs::path run) {
  if (!has(run, "events")) throw input_error("there is no run in {}: it has no events", run.string());
  auto files = coordinator_files(run);
  if (files.empty() && !has(run, "job.toml")) throw finished(run);
  if (files.empty()) files.insert(process_list(run));
  std::vector<std::string> lines;
  std::optional<Error> failure;
  for (const auto& file : files) {
    try {
      const Options options = aimed_by(file, {});
      const Status status = co_await ask_status(options);
      if (!lines.empty()) lines.emplace_back();
      std::ranges::copy(lines_of(status), std::back_inserter(lines));
    } catch (const Error& error) {
      failure = error;
    }
  }
  if (!failure || !lines.empty()) co_return lines;
  if (failure->kind() == Error::Kind::input) throw Error(*failure);
  throw running_error("the run in {} was stopped, or is out of reach: {}", run.string(), failure->what());
}

}  // namespace

awaitable<void> run_coordinator_in_folder(Environment environment, Options options, CoordinatorHooks hooks,
                                          std::weak_ptr<Role>* role) {
  const bool reports = !options.run_folder.empty() && options.process_list.empty();
  std::optional<CoordinatorFile> file;
  hooks.on_change = [&, tell = std::move(hooks.on_change)](const Status& status) {
    try {
      if (!options.process_list.empty()) list_processes(options.process_list, status);
    } catch (const Error& error) {
      if (options.log) options.log(Severity::warning, error.what());
    }
    if (tell) tell(status);
  };
  hooks.on_listening = [&, tell = std::move(hooks.on_listening)](const std::string& address) {
    if (reports) file.emplace(options, address);
    if (tell) tell(address);
  };
  std::exception_ptr failure;
  try {
    co_await run_coordinator(environment, options, hooks, role);
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::input || error.outcome() == Error::Outcome::evicted) throw;
    failure = std::current_exception();
  }
  file.reset();
  if (reports) report_on_run(options.run_folder, options.trace, options.log);
  if (failure) std::rethrow_exception(failure);
}

awaitable<void> run_coordinator(Options options, OnListening on_listening) {
  const Environment environment = co_await host_environment(options);
  const CoordinatorHooks hooks{std::move(on_listening)};
  co_await run_coordinator_in_folder(environment, options, hooks);
}

Options aimed_at_training(const fs::path& run, Options options) {
  return aimed_by(process_list(run), std::move(options));
}

bool is_coordinator_in(const fs::path& list) {
  const Json all = Json::parse(std::ifstream(list), nullptr, false);
  return all.is_array() && !all.empty() && all[0].contains("pid") && all[0]["pid"] == ::getpid() &&
         all[0].value("host", "") == host_name();
}

awaitable<std::vector<std::string>> status_table(std::string place) {
  std::error_code counts_as_absent;
  if (fs::is_directory(place, counts_as_absent) || place.find(':') == std::string::npos ||
      place.find('/') != std::string::npos) {
    co_return co_await status_in(place);
  }
  const Options options{.coordinator = place, .timeouts = {.join = {}}};
  co_return lines_of(co_await ask_status(options));
}

}  // namespace paceline

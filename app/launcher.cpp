#include "app/launcher.hpp"

#include <poll.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <random>

#include "app/report.hpp"
#include "transport/address.hpp"

namespace paceline::app {
namespace {

constexpr std::chrono::milliseconds look_interval{20};
// After a failure the others end by themselves, with their event logs whole, well within this.
constexpr std::chrono::seconds grace_time{1};
// The roles find a frozen peer themselves, but not one that froze before it joined or after it left.
constexpr std::chrono::seconds stop_patience{11};

volatile std::sig_atomic_t caught_signal = 0;

void catch_signals() {
  struct sigaction action{};  // Without SA_RESTART, so that a signal also ends a write to a full pipe.
  action.sa_handler = [](int number) { caught_signal = number; };
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction before{};
    ::sigaction(number, &action, &before);
    if (number == SIGHUP && before.sa_handler == SIG_IGN) std::signal(number, SIG_IGN);  // As under nohup.
  }
  std::signal(SIGCHLD, SIG_DFL);  // If our parent ignored it, we would never learn a child's status.
}

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace

Launcher::Process::Process(train::ProcessEntry listed, std::vector<std::string> words)
    : child(std::move(words)), entry(std::move(listed)) {
  entry.pid = child.pid();
}

std::string Launcher::Process::name() const {
  if (entry.role == "coordinator") return fmt::format("the coordinator (pid {})", entry.pid);
  return fmt::format("{} {} (pid {})", entry.role, entry.rank, entry.pid);
}

Launcher::Launcher(std::string program, const train::Job& job, train::RunFolder folder, Console& console)
    : program_(std::move(program)),
      job_(job),
      folder_(std::move(folder)),
      console_(console),
      job_name_(fmt::format("train-{:08x}", std::random_device()())) {}

int Launcher::run() {
  catch_signals();
  start("coordinator", 0, job_.cluster.address);
  auto last_look = Time::now();
  while (
      caught_signal == 0 && since_failure_ < grace_time &&
      !std::ranges::all_of(processes_, [](const Process& process) { return process.child.end_status().has_value(); })) {
    wait_for_news();
    // Time during which we were stopped ourselves, as by Ctrl-Z, counts for little.
    const auto now = Time::now();
    const auto elapsed = std::min<Time::duration>(now - std::exchange(last_look, now), 10 * look_interval);
    for (Process& process : processes_) look_at(process, elapsed);
    if (failure_) since_failure_ += elapsed;
    if (std::exchange(list_is_stale_, false)) list_processes();
  }
  for (Process& process : processes_) process.child.kill();
  if (failure_ && caught_signal == 0) throw Error(*failure_);
  return caught_signal;
}

void Launcher::start(const std::string& role, std::uint32_t rank, const std::string& coordinator) {
  // A worker's address is the host's. The others report theirs.
  processes_.emplace_back(train::ProcessEntry{role, rank, host_name(), 0, Address::parse(coordinator).host},
                          std::vector{program_, std::string("role"), role, std::to_string(rank),
                                      std::filesystem::absolute(folder_.path()).string(), coordinator, job_name_});
}

void Launcher::start_the_rest(const std::string& coordinator) {
  const auto shards = job_.cluster.colocate ? 0 : train::options_of(job_).shards;
  for (std::uint32_t rank = 0; rank < shards; ++rank) start("shard", rank, coordinator);
  for (std::uint32_t rank = 0; rank < job_.cluster.workers; ++rank) start("worker", rank, coordinator);
}

void Launcher::wait_for_news() const {
  std::vector<pollfd> pipes;
  for (const Process& process : processes_) pipes.push_back({process.child.reports_descriptor(), POLLIN, 0});
  ::poll(pipes.data(), pipes.size(), static_cast<int>(look_interval.count()));
}

void Launcher::look_at(Process& process, Time::duration elapsed) {
  for (const auto& line : process.child.refresh()) on_report(process, line);
  const auto status = process.child.end_status();
  if (status && !std::exchange(process.accounted_for, true)) on_end(process, *status);
  process.stopped_for = process.child.stopped() ? process.stopped_for + elapsed : Time::duration();
  if (process.stopped_for > stop_patience) {
    fail(running_error("{} has been stopped by a signal for {} s; run the job again", process.name(),
                       stop_patience.count()));
  }
}

void Launcher::on_report(Process& process, const std::string& line) {
  if (line.empty() || caught_signal != 0) return;
  const auto text = line.substr(1);
  switch (static_cast<Report>(line.front())) {
    case Report::listening:
      on_listening(process, text);
      break;
    case Report::line:
      console_.line(text);
      break;
    case Report::warning:
      console_.warning(text);
      break;
    case Report::progress:
      console_.progress(std::strtod(text.c_str(), nullptr), text.substr(text.find(' ') + 1));
      break;
    case Report::failure:
      fail(Error(text));
      break;
    case Report::bad_input:
      fail(Error(text, Error::Kind::input));
      break;
  }
}

void Launcher::on_listening(Process& process, const std::string& text) {
  const auto address = text.substr(text.find(' ') + 1);
  list_is_stale_ = true;
  if (process.entry.role == "worker") {
    const auto rank = static_cast<std::uint32_t>(std::stoul(text));
    colocated_shards_.push_back({"shard", rank, process.entry.host, process.entry.pid, address});
    return;
  }
  process.entry.address = address;
  if (&process == &processes_.front()) start_the_rest(address);
}

void Launcher::on_end(const Process& process, int status) {
  if (WIFEXITED(status)) {
    const int code = WEXITSTATUS(status);
    if (code != 0) fail(running_error("{} ended with status {} and gave no cause", process.name(), code));
    return;
  }
  // Its peers may have missed it first, but they cannot know how it died.
  if (std::exchange(failure_is_a_death_, true)) return;
  const int number = WTERMSIG(status);
  failure_ = running_error("{} was killed by signal {} ({}); {}run the job again", process.name(), number,
                           ::strsignal(number), number == SIGKILL ? "see whether memory ran out, then " : "");
}

void Launcher::fail(const Error& error) {
  if (!failure_) failure_ = error;
}

void Launcher::list_processes() {
  std::vector<train::ProcessEntry> entries;
  for (const Process& process : processes_) entries.push_back(process.entry);
  entries.insert(entries.end(), colocated_shards_.begin(), colocated_shards_.end());
  folder_.write_processes(entries);
}

}  // namespace paceline::app

#include "app/launcher.hpp"

#include <poll.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "app/commands.hpp"
#include "base/errors.hpp"

namespace paceline::app {
namespace {

constexpr std::chrono::milliseconds look_interval{20};
// Once the job has ended, the others follow by themselves, with their event logs whole, well within this.
constexpr std::chrono::seconds grace_time{1};
// The roles find a frozen peer a little sooner, but not one that froze before it joined.
constexpr std::chrono::seconds stop_patience{11};

volatile std::sig_atomic_t caught_signal = 0;
volatile std::sig_atomic_t caught_count = 0;

void catch_signals() {
  struct sigaction action{};  // Without SA_RESTART, so that a signal also ends a write to a full pipe.
  action.sa_handler = [](int number) {
    // Only a second Ctrl-C is impatience: `timeout` and batch systems send their signal twice.
    if (caught_signal == 0 || number == SIGINT) caught_count = caught_count + 1;
    if (caught_signal == 0) caught_signal = number;
    std::signal(SIGPIPE, SIG_IGN);  // The same Ctrl-C ends a `tee` behind us, and the job has yet to be saved.
  };
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGXCPU}) {
    struct sigaction before{};
    ::sigaction(number, &action, &before);
    if (number == SIGHUP && before.sa_handler == SIG_IGN) std::signal(number, SIG_IGN);  // As under nohup.
  }
  std::signal(SIGCHLD, SIG_DFL);  // If our parent ignored it, we would never learn a child's status.
}

}  // namespace

Launcher::Process::Process(std::string kind, std::uint32_t number, std::vector<std::string> words)
    : child(std::move(words)), role(std::move(kind)), rank(number) {}

std::string Launcher::Process::name() const {
  if (role == "coordinator") return fmt::format("the coordinator (pid {})", child.pid());
  return fmt::format("{} {} (pid {})", role, rank, child.pid());
}

Launcher::Launcher(std::string program, const train::Job& job, train::RunFolder folder, std::string address,
                   const train::Setbacks& setbacks, Console& console)
    : program_(std::move(program)),
      job_(job),
      folder_(std::move(folder)),
      address_(std::move(address)),
      console_(console),
      job_name_(fmt::format("train-{:08x}", std::random_device()())),
      ending_{.setbacks = setbacks} {}

Launcher::Ending Launcher::run() {
  catch_signals();
  start("coordinator", 0);
  for (auto last_look = Time::now(); !is_over();) {
    wait_for_news();
    // Time during which we were stopped ourselves, as by Ctrl-Z, counts for little.
    const auto now = Time::now();
    const auto elapsed = std::min<Time::duration>(now - std::exchange(last_look, now), 10 * look_interval);
    if (caught_signal != 0) pass_signal_on(elapsed);
    for (Process& process : processes_) look_at(process, elapsed);
    if (ending_.failure || has_ended_well_) since_end_ += elapsed;
  }
  if (!ending_.failure) ending_.failure = workers_failure_;
  if (!ending_.failure && !has_ended_well_ && last_death_) {  // Nobody was left to say so.
    ending_.failure = last_death_;
    ending_.may_start_again = true;
  }
  for (Process& process : processes_) {
    if (ending_.failure && process.child.stopped() && !process.accounted_for)
      on_death(process, "was stopped by a signal");
    process.child.kill();
  }
  if (ending_.failure && death_) ending_.failure = death_;
  ending_.may_start_again |= ending_.failure && ending_.failure->outcome() == Error::Outcome::resumable;
  ending_.signal = caught_signal;
  return ending_;
}

bool Launcher::is_over() const {
  const auto has_ended = [this](const Process& process) {
    return process.child.end_status() || (process.accounted_for && process.child.stopped()) ||
           (process.child.stopped() && folder_.is_finished());
  };
  if (since_end_ >= grace_time || std::ranges::all_of(processes_, has_ended)) return true;
  const std::chrono::duration<double> patience(job_.checkpoint.grace_seconds);
  return caught_signal != 0 &&
         (!training_ || caught_count > 1 || since_signal_ > patience + (saving_ ? save_time : std::chrono::seconds()));
}

void Launcher::start(const std::string& role, std::uint32_t rank) {
  processes_.emplace_back(
      role, rank,
      std::vector{program_, std::string("role"), role, std::to_string(rank),
                  std::filesystem::absolute(folder_.path()).string(), address_, job_name_, std::to_string(::getpid()),
                  std::to_string(ending_.setbacks.shards_lost), std::to_string(ending_.setbacks.coordinators_lost),
                  std::to_string(ending_.setbacks.samples_redone)});
}

void Launcher::start_the_rest() {
  const auto shards = job_.cluster.colocate ? 0 : train::options_of(job_).shards;
  for (std::uint32_t rank = 0; rank < shards; ++rank) start("shard", rank);
  for (std::uint32_t rank = 0; rank < job_.cluster.workers; ++rank) start("worker", rank);
}

void Launcher::wait_for_news() const {
  std::vector<pollfd> pipes;
  for (const Process& process : processes_) pipes.push_back({process.child.message_descriptor(), POLLIN, 0});
  ::poll(pipes.data(), pipes.size(), static_cast<int>(look_interval.count()));
}

void Launcher::pass_signal_on(Time::duration elapsed) {
  since_signal_ += elapsed;
  if (std::exchange(ending_.signal, caught_signal) != 0) return;
  for (const Process& process : processes_) process.child.signal(stop_signal);
}

void Launcher::look_at(Process& process, Time::duration elapsed) {
  for (const auto& line : process.child.refresh()) on_child_message(process, line);
  process.stopped_for = process.child.stopped() ? process.stopped_for + elapsed : Time::duration();
  const auto status = process.child.end_status();
  if (process.accounted_for || (!status && process.stopped_for < stop_patience)) return;
  process.accounted_for = true;
  if (!status) return on_death(process, "was stopped by a signal");
  if (WIFSIGNALED(*status)) {
    const int number = WTERMSIG(*status);
    return on_death(process, fmt::format("was killed by signal {} ({})", number, ::strsignal(number)));
  }
  has_ended_well_ |= WEXITSTATUS(*status) == 0 && process.role != "worker";
  if (WEXITSTATUS(*status) != 0 && !ending_.failure && !started_) {
    ending_.failure = running_error("{} ended with status {} and gave no cause", process.name(), WEXITSTATUS(*status));
  }
}

std::uint32_t Launcher::shards_in(const Process& process) const {
  const Options options = train::options_of(job_);
  if (process.role != "worker" || !job_.cluster.colocate) return process.role == "shard" ? 1 : 0;
  return (options.shards + options.workers - 1 - process.rank) / options.workers;
}

// Once the job has started, it is for the rest to say whether it goes on.
void Launcher::on_death(const Process& process, const std::string& how) {
  const Error death = running_error("{} {}", process.name(), how);
  ending_.setbacks.shards_lost += shards_in(process);
  ending_.setbacks.coordinators_lost += process.role == "coordinator" ? 1 : 0;
  last_death_ = death;
  if (training_) return console_.warning(death.what());
  if (!started_ && !ending_.failure) ending_.failure = death;
  if (death_ && process.role != "coordinator") return;
  death_ = death;
  ending_.may_start_again = process.role != "coordinator";
}

// A worker's failure that is the job's reaches us through the others too, or else all end.
void Launcher::on_failure(const Process& process, Error failure) {
  auto& first = started_ && process.role == "worker" ? workers_failure_ : ending_.failure;
  if (!first) first = std::move(failure);
}

void Launcher::on_child_message(const Process& process, const std::string& line) {
  if (line.empty()) return;
  const auto kind = static_cast<ChildMessage>(line.front());
  const auto text = line.substr(1);
  if (kind == ChildMessage::listening) {
    address_ = text;
    start_the_rest();
  } else if (kind == ChildMessage::failure || kind == ChildMessage::bad_input) {
    return on_failure(process,
                      Error(text, kind == ChildMessage::bad_input ? Error::Kind::input : Error::Kind::running));
  } else if (kind == ChildMessage::resumable_failure) {
    return on_failure(process, Error(text, Error::Kind::running, Error::Outcome::resumable));
  } else if (kind == ChildMessage::progress) {
    if (!std::exchange(training_, true) && death_ && !ending_.failure) {
      console_.warning(death_->what());
      death_.reset();
      ending_.may_start_again = false;
    }
    ending_.samples = std::strtoull(text.c_str(), nullptr, 10);
  }
  started_ |= kind == ChildMessage::started;
  saving_ |= kind == ChildMessage::saving;
  console_.show(kind, text);
}

}  // namespace paceline::app

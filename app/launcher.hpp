#pragma once

#include <list>

#include "app/child.hpp"
#include "app/console.hpp"
#include "train/run_folder.hpp"

namespace paceline::app {

/// Runs a job's processes on this machine, shows what they report, and sees to it that all of them end.
class Launcher {
 public:
  Launcher(std::string program, const train::Job& job, train::RunFolder folder, Console& console);

  /// Returns 0 when the job is done, or the signal that stopped it. Throws the job's first Error if it failed.
  [[nodiscard]] int run();

 private:
  using Time = std::chrono::steady_clock;

  struct Process {
    Process(train::ProcessEntry listed, std::vector<std::string> words);
    [[nodiscard]] std::string name() const;

    Child child;
    train::ProcessEntry entry;
    Time::duration stopped_for{};
    bool accounted_for = false;
  };

  void start(const std::string& role, std::uint32_t rank, const std::string& coordinator);
  void start_the_rest(const std::string& coordinator);
  void wait_for_news() const;
  void look_at(Process& process, Time::duration elapsed);
  void on_report(Process& process, const std::string& line);
  void on_listening(Process& process, const std::string& text);
  void on_end(const Process& process, int status);
  void fail(const Error& error);
  void list_processes();

  std::string program_;
  const train::Job& job_;
  train::RunFolder folder_;
  Console& console_;
  std::string job_name_;
  std::list<Process> processes_;
  std::vector<train::ProcessEntry> colocated_shards_;
  bool list_is_stale_ = false;

  std::optional<Error> failure_;
  bool failure_is_a_death_ = false;
  Time::duration since_failure_{};
};

}  // namespace paceline::app

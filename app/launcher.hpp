#pragma once

#include <csignal>
#include <list>

#include <paceline/error.hpp>

#include "app/child.hpp"
#include "app/console.hpp"
#include "train/run_folder.hpp"

namespace paceline::app {

/// From the launcher to its children: save a checkpoint, and end.
constexpr int stop_signal = SIGUSR1;

/// Runs a job's processes on this machine once, shows what they report, and sees to it that all of them end.
class Launcher {
 public:
  struct Ending {
    int signal = 0;  ///< That stopped the job.
    std::optional<Error> failure;
    bool may_start_again = false;  ///< The failure came of deaths, and those processes can be replaced.
    train::Setbacks setbacks;      ///< With the deaths that it has seen.
    std::uint64_t samples = 0;     ///< How far the job had come, roughly.
  };

  /// The coordinator listens on `address`.
  Launcher(std::string program, const train::Job& job, train::RunFolder folder, std::string address,
           const train::Setbacks& setbacks, Console& console);

  [[nodiscard]] Ending run();

 private:
  using Time = std::chrono::steady_clock;

  struct Process {
    Process(std::string kind, std::uint32_t number, std::vector<std::string> words);
    [[nodiscard]] std::string name() const;

    Child child;
    std::string role;
    std::uint32_t rank;
    Time::duration stopped_for{};
    bool accounted_for = false;
  };

  void start(const std::string& role, std::uint32_t rank);
  void start_the_rest();
  [[nodiscard]] bool is_over() const;
  void wait_for_news() const;
  void pass_signal_on(Time::duration elapsed);
  void look_at(Process& process, Time::duration elapsed);
  void on_child_message(const Process& process, const std::string& line);
  void on_death(const Process& process, const std::string& how);
  void on_failure(const Process& process, Error failure);
  [[nodiscard]] std::uint32_t shards_in(const Process& process) const;

  std::string program_;
  const train::Job& job_;
  train::RunFolder folder_;
  std::string address_;
  Console& console_;
  std::string job_name_;
  std::list<Process> processes_;

  Ending ending_;
  bool started_ = false;
  bool training_ = false;
  bool saving_ = false;
  bool has_ended_well_ = false;
  std::optional<Error> last_death_;
  std::optional<Error> death_;            // Before training. It explains a failure better than any peer can.
  std::optional<Error> workers_failure_;  // Which may be its own alone.
  Time::duration since_end_{};
  Time::duration since_signal_{};
};

}  // namespace paceline::app

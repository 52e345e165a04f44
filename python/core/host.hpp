#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <atomic>
#include <future>
#include <mutex>

#include <paceline/worker.hpp>

#include "python/core/interrupts.hpp"
#include "runtime/client/blocking_loop.hpp"
#include "runtime/control/rendezvous.hpp"

namespace paceline::python {

/// In a forked child, a handle's destructor would write to the parent's loop.
template <class Handle, class... Arguments>
std::shared_ptr<Handle> of_this_process(Arguments&&... arguments) {
  return {new Handle(std::forward<Arguments>(arguments)...), [parent = ::getpid()](const Handle* owned) {
            if (::getpid() == parent) delete owned;
          }};
}

/// The roles that this process has in one job, on one loop whose thread never touches Python. Call it with the GIL.
/// Whatever a signal's handler raises in a wait halts it.
class Host {
 public:
  Host();
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;
  ~Host();

  /// Returns where it listens.
  std::string start_coordinator(Options options);
  void start_shard(Options options);
  /// This process may then come to have a further shard, or the coordinator.
  Worker join(Options options);

  /// Where the coordinator is, if it has moved. Any thread.
  [[nodiscard]] std::string new_coordinator() const;
  /// Returns when the job has ended, and throws if it failed.
  void wait_for_servers();
  /// Whether that call would return at once, after a wait that no signal ends. For one thread at a time.
  bool servers_end_within(double seconds);
  /// Has the process wait as it exits, unless with an error, which Python does not tell its own exit handlers.
  /// Returns false where that cannot be done.
  bool wait_for_servers_at_exit();
  /// Ends the roles without leaving, as the death of this process would. The coordinator of a job that has not
  /// started first tells it `cause`.
  void halt(const Error& cause);
  /// With our log, and with new_coordinator() kept current.
  [[nodiscard]] Options heard(Options options) const;
  [[nodiscard]] boost::asio::io_context& context() const { return loop_->context(); }
  /// Throws Error once halted, and in a forked child.
  void require_running() const;

  /// Runs what `start` returns on the loop, and waits for it without the GIL.
  auto wait(const auto& start, std::chrono::microseconds spin = {}) {
    require_running();
    const LogsOnExit logs{*this};
    const nanobind::gil_scoped_release others_run;
    interrupts_ = {};
    return loop_->wait(start(), spin);
  }
  auto call(auto function) {
    return wait([&] { return detail::call(std::move(function)); });
  }

  /// While there is one, tasks that have no other way to find the coordinator read it.
  std::optional<Notice> notice;
  /// For the roles that start from now on.
  std::function<void(const std::string&)> on_new_coordinator;

 private:
  struct Journal;
  struct Servers;
  struct LogsOnExit {
    ~LogsOnExit() { host.pass_on_logs(); }
    Host& host;
  };

  void meanwhile();
  void pass_on_logs() noexcept;

  static inline thread_local Interrupts interrupts_;
  pid_t process_ = ::getpid();
  std::shared_ptr<Journal> journal_;
  std::shared_ptr<blocking::Loop> loop_;
  std::shared_ptr<Servers> servers_;
  std::future<void> servers_ended_;
  std::once_flag halting_;
  std::atomic<bool> halted_ = false;
};

}  // namespace paceline::python

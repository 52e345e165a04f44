#include "python/core/host.hpp"

#include <cstdlib>
#include <list>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/use_future.hpp>

#include "runtime/client/worker_role.hpp"
#include "runtime/control/coordinator.hpp"
#include "runtime/server/shard.hpp"

namespace paceline::python {
namespace {

namespace asio = boost::asio;
namespace nb = nanobind;

// Enough for a role's last messages.
constexpr std::chrono::seconds halt_time{2};

}  // namespace

// The lines that wait for a thread with the GIL.
struct Host::Journal {
  std::mutex mutex;
  std::vector<std::pair<Severity, std::string>> lines;
  std::string new_coordinator;
};

// Loop's thread only.
struct Host::Servers : std::enable_shared_from_this<Servers> {
  explicit Servers(asio::io_context& context) : loop(context), changed(context) {}

  // A spare shard's failure does not count, since it may have come too late for the job.
  void spawn(awaitable<void> role, bool counts) {
    ++running;
    asio::co_spawn(loop, std::move(role), [self = shared_from_this(), counts](const std::exception_ptr& error) {
      --self->running;
      self->note(error, counts);
    });
  }

  // The waiting thread gets a copy, as in run_on().
  void note(const std::exception_ptr& error, bool counts) {
    changed.notify();
    try {
      if (error && counts && !failure) std::rethrow_exception(error);
    } catch (const Error& ours) {
      failure = ours;
    } catch (const std::exception& other) {
      failure = Error(other.what());
    }
  }

  awaitable<void> coordinate(Options options, CoordinatorHooks hooks) {
    const Environment environment = co_await host_environment(options);
    co_await run_coordinator_in_folder(environment, options, hooks, &coordinator);
  }

  awaitable<Environment> environment_for(Options options) {
    Environment environment = co_await host_environment(options);
    environment.on_leading = [weak = weak_from_this()](const std::weak_ptr<Role>& successor) {
      if (const auto self = weak.lock()) self->others.push_back(successor);
    };
    co_return environment;
  }

  awaitable<void> serve(Options options, OnListening on_listening) {
    const Environment environment = co_await environment_for(options);
    co_await run_shard(environment, options, on_listening, &others.emplace_back());
  }

  // Returns the address that the role gives its OnListening.
  awaitable<std::string> start(std::function<awaitable<void>(OnListening)> role) {
    const auto address = std::make_shared<std::string>();
    const OnListening on_listening = [this, address](const std::string& listening) {
      *address = listening;
      changed.notify();
    };
    spawn(role(on_listening), true);
    while (address->empty() && !failure) co_await changed.wait();
    if (failure) throw Error(*failure);
    co_return *address;
  }

  awaitable<void> end() {
    while (running > 0) co_await changed.wait();
    if (failure) throw Error(*failure);
  }

  awaitable<Worker> join(Options options) {
    const Environment environment = co_await environment_for(options);
    options.start_shard = [weak = weak_from_this()](const Options& spare) {
      if (const auto self = weak.lock()) self->spawn(self->serve(spare, {}), false);
    };
    Worker worker = co_await WorkerRole::join(environment, options);
    WorkerRole::of(worker)->call_cut_at_evictions();
    others.push_back(WorkerRole::of(worker));
    co_return worker;
  }

  awaitable<void> halt(Error cause) {
    if (const auto role = coordinator.lock(); role && !has_started) {
      role->abort(cause);
      co_await outlast(role);
    }
    others.push_back(coordinator);
    for (const auto& other : others) {
      if (const auto role = other.lock()) role->drop_out(cause);
    }
    for (const auto& other : others) co_await outlast(other.lock());
  }

  static awaitable<void> outlast(std::shared_ptr<Role> role) {
    try {
      if (role) co_await role->end();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it has ended, and we know why.
    }
  }

  asio::io_context& loop;
  Signal changed;
  std::weak_ptr<Role> coordinator;
  std::list<std::weak_ptr<Role>> others;
  bool has_started = false;
  std::size_t running = 0;
  std::optional<Error> failure;
};

Host::Host()
    : journal_(std::make_shared<Journal>()),
      loop_(blocking::Loop::make([this] { meanwhile(); })),
      servers_(std::make_shared<Servers>(loop_->context())) {}

// A forked child shares the loop's descriptors with its parent, and must not touch them.
Host::~Host() {
  if (::getpid() == process_) return;
  (void)new (std::nothrow) std::shared_ptr<Servers>(std::move(servers_));  // NOLINT(bugprone-unused-return-value)
}

Options Host::heard(Options options) const {
  options.log = [journal = journal_](Severity severity, std::string_view line) {
    const std::scoped_lock lock(journal->mutex);
    journal->lines.emplace_back(severity, line);
  };
  options.on_new_coordinator = [journal = journal_, tell = on_new_coordinator](const std::string& address) {
    if (tell) tell(address);
    const std::scoped_lock lock(journal->mutex);
    journal->new_coordinator = address;
  };
  return options;
}

std::string Host::start_coordinator(Options options) {
  options = heard(std::move(options));
  const auto role = [&, servers = servers_.get()](const OnListening& on_listening) {
    return servers->coordinate(options,
                               {on_listening, [servers](const Status& /*status*/) { servers->has_started = true; }});
  };
  return wait([&] { return servers_->start(role); });
}

void Host::start_shard(Options options) {
  options = heard(std::move(options));
  const auto role = [&](const OnListening& on_listening) { return servers_->serve(options, on_listening); };
  (void)wait([&] { return servers_->start(role); });
}

void Host::wait_for_servers() {
  wait([this] { return servers_->end(); });
}

bool Host::servers_end_within(double seconds) {
  require_running();
  if (!servers_ended_.valid()) servers_ended_ = asio::co_spawn(context(), servers_->end(), asio::use_future);
  const LogsOnExit logs{*this};
  const nb::gil_scoped_release others_run;
  return servers_ended_.wait_for(std::chrono::duration<double>(seconds)) == std::future_status::ready;
}

bool Host::wait_for_servers_at_exit() {
#ifdef __GLIBC__
  struct Remains {
    std::shared_ptr<blocking::Loop> loop;
    std::shared_ptr<Servers> servers;
    std::shared_ptr<Journal> journal;
  };
  const auto wait_if_all_is_well = [](int status, void* argument) {
    const auto& remains = *static_cast<Remains*>(argument);
    if (status == 0) asio::co_spawn(remains.loop->context(), remains.servers->end(), asio::use_future).wait();
    remains.loop->abandon();
    const std::scoped_lock lock(remains.journal->mutex);
    for (const auto& [severity, line] : remains.journal->lines) {  // Python's logger is gone.
      if (severity == Severity::warning) std::fprintf(stderr, "%s\n", line.c_str());
    }
  };
  return !halted_ && ::on_exit(wait_if_all_is_well, new Remains{loop_, servers_, journal_}) == 0;
#else
  return false;
#endif
}

Worker Host::join(Options options) {
  options = heard(std::move(options));
  return wait([&] { return servers_->join(options); });
}

std::string Host::new_coordinator() const {
  const std::scoped_lock lock(journal_->mutex);
  return journal_->new_coordinator;
}

void Host::halt(const Error& cause) {
  if (::getpid() != process_) return;
  notice.reset();
  const nb::gil_scoped_release others_run;
  std::call_once(halting_, [&] {
    const auto ended = std::make_shared<std::promise<void>>();
    asio::co_spawn(context(), servers_->halt(cause),
                   [ended, alive = servers_](const std::exception_ptr& /*none*/) { ended->set_value(); });
    (void)ended->get_future().wait_for(halt_time);
    loop_->abandon();
    halted_ = true;
  });
}

void Host::require_running() const {
  if (::getpid() != process_) throw input_error("a forked process cannot use its parent's job");
  if (halted_) throw running_error("this process has dropped out of its job");
}

void Host::meanwhile() {
  require_running();
  const nb::gil_scoped_acquire python;
  try {
    interrupts_.check();
  } catch (const nb::python_error&) {
    halt(running_error("the coordinator's process was interrupted"));
    throw;
  }
  pass_on_logs();
}

void Host::pass_on_logs() noexcept {
  decltype(journal_->lines) lines;
  {
    const std::scoped_lock lock(journal_->mutex);
    lines.swap(journal_->lines);
  }
  try {
    for (const auto& [severity, line] : lines) {
      const auto logger = nb::module_::import_("logging").attr("getLogger")("paceline");
      const auto text = nb::bytes(line.data(), line.size()).attr("decode")("utf-8", "replace");
      logger.attr(severity == Severity::warning ? "warning" : "info")("%s", text);
    }
  } catch (const nb::python_error& error) {
    if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();  // It is not ours to swallow.
  }
}

}  // namespace paceline::python

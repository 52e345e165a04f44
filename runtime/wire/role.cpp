#include "runtime/wire/role.hpp"

#include <unistd.h>

#include <random>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/this_coro.hpp>
#include <boost/asio/thread_pool.hpp>
#include <paceline/run_on.hpp>

#include "base/resources.hpp"
#include "transport/interfaces.hpp"
#include "transport/verbs/settings.hpp"

namespace paceline {
namespace {

namespace asio = boost::asio;
using std::chrono::duration_cast;
using std::chrono::microseconds;

// The grain of every deadline, and the pause between attempts to connect.
constexpr std::chrono::milliseconds tick_time{50};
// How long a failing role tries to tell its peers the cause.
constexpr std::chrono::seconds abort_time{1};
// Also what the event log of a killed process can lack.
constexpr std::chrono::milliseconds flush_interval{500};
constexpr std::chrono::seconds least_logged_stall{1};
// At first, the time is checked in every tick.
constexpr std::chrono::seconds time_check_interval{1};
constexpr std::int64_t max_unix_us = std::int64_t{1} << 52;
constexpr std::chrono::milliseconds least_silence = 10 * tick_time;
// So that a Hello fits what a stranger may send.
constexpr std::size_t max_job_name_bytes = 256;

microseconds unix_time() { return duration_cast<microseconds>(std::chrono::system_clock::now().time_since_epoch()); }

}  // namespace

Options validated(Options options) {
  if (options.timeouts.silence < least_silence) {
    throw input_error("the silence timeout must be at least {} ms", least_silence.count());
  }
  if (options.job.size() > max_job_name_bytes)
    throw input_error("a job's name has at most {} bytes", max_job_name_bytes);
  if (options.shard_threads < 1 || options.shard_threads > max_shard_threads) {
    throw input_error("shard_threads is {}, but must be from 1 to {}", options.shard_threads, max_shard_threads);
  }
  if (options.replicas > 2) throw input_error("replicas is {}, but must be 1 or 2", options.replicas);
  (void)Advertising(options);
  if (!options.metrics.empty() && Address::parse(options.metrics).port == 0)
    throw input_error("metrics is '{}', but must be HOST:PORT", options.metrics);
  if (options.transport == Transport::rdma && options.encryption == Encryption::on) {
    throw input_error("encryption is on, which cannot cover RDMA; leave one of the two at auto");
  }
  options.rdma = verbs::completed(std::move(options.rdma));
  // Ten years stand for any longer time, which could overflow in nanoseconds.
  for (auto* timeout : {&options.timeouts.join, &options.timeouts.silence, &options.timeouts.wait}) {
    *timeout = std::min<std::chrono::milliseconds>(*timeout, std::chrono::years(10));
  }
  return options;
}

awaitable<Environment> host_environment(Options options) {
  const auto executor = co_await asio::this_coro::executor;
  // Before Boost 1.83, target() does not check the type.
  if (executor.target_type() != typeid(asio::io_context::executor_type)) {
    throw input_error("start a role from a coroutine that runs directly on an io_context");
  }
  auto& loop = executor.target<asio::io_context::executor_type>()->context();
  const Secret secret = options.secret.empty() ? Secret::of_user() : Secret(options.secret, "Options::secret");
  // Containers may share a host's name and a pid.
  static const auto token = std::random_device()();
  const NetworkSettings settings{secret, options.encryption, options.rdma, options.rank};
  auto network = host_network(loop, settings, std::move(options.log));
  const auto process = fmt::format("{} {} {}", host_name(), ::getpid(), token);
  co_return Environment{loop, real_time(loop), std::move(network), true, process, network_identity()};
}

Error out_of_turn() { return running_error("it sent a message out of turn"); }

void send_to_all(std::span<Peer* const> peers, const Control& message) {
  const auto bytes = std::make_shared<const std::string>(encode(message));
  for (Peer* peer : peers) {
    if (peer != nullptr) peer->send(bytes);
  }
}

std::vector<Rank> relayed_to(const Peer& from, Control& message) {
  const Rank sender{from.rank()};
  if (auto* call = std::get_if<Call>(&message); call && !call->workers.empty())
    return std::exchange(call->workers, {sender});
  if (auto* reply = std::get_if<Reply>(&message); reply && reply->worker)
    return {std::exchange(*reply->worker, sender)};
  return {};
}

Role::Role(Environment environment, Options options, Identity identity)
    : environment_(std::move(environment)),
      options_(validated(std::move(options))),
      identity_(identity),
      born_(environment_.time->now()),
      born_unix_(offset_between([this] { return age(); }, unix_time)),
      changed_(loop()),
      ending_signal_(loop()),
      last_tick_(born_) {
  if (identity.rank != Options::next_rank) open_event_log();
}

void Role::open_event_log() {
  if (options_.run_folder.empty()) return;
  const auto host = host_name();
  const EventLog::Origin origin{to_string(identity_.kind),
                                identity_.rank / identity_.threads,
                                identity_.rank % identity_.threads,
                                host,
                                usable_cores(),
                                born_unix_};
  events_ = EventLog(options_.run_folder, origin, options_.trace);
}

void Role::close_event_log() {
  if (!events_.is_open() || events_.close()) return;
  log(Severity::warning, fmt::format("could not write all of {}", events_.path().string()));
}

void Role::take_rank(std::uint32_t rank, std::uint32_t threads) {
  identity_.threads = threads;
  options_.rank = identity_.rank = rank;
  open_event_log();
}

void Role::check_time(Peer& coordinator) {
  const auto interval = uptime_ < time_check_interval * 10 ? Duration() : time_check_interval;
  if (!events_.is_open() || asked_the_time_.lock().get() == &coordinator || uptime_ - time_checked_at_ < interval)
    return;
  asked_the_time_ = coordinator.weak();
  time_checked_at_ = uptime_;
  coordinator.send(TimeCheck{(born_unix_ + age()).count()});
}

void Role::on_time_check(Peer& peer, const TimeCheck& check) {
  const auto now = born_unix_ + age();
  if (identity_.kind == RoleKind::coordinator) return peer.send(TimeCheck{check.asked_us, now.count()});
  const auto is_a_time = [](std::int64_t us) { return us >= 0 && us < max_unix_us; };
  if (std::exchange(asked_the_time_, {}).lock().get() != &peer || !is_a_time(check.asked_us) ||
      !is_a_time(check.answer_us))
    throw out_of_turn();
  if (clock_offset_.learn(microseconds(check.asked_us), microseconds(check.answer_us), now)) {
    events_.record(EventLog::Offset{age(), clock_offset_.value()});
  }
}

void Role::log(Severity severity, std::string_view line) const {
  if (options_.log) options_.log(severity, line);
}

microseconds Role::age() const { return duration_cast<microseconds>(environment_.time->now() - born_); }

awaitable<void> Role::start(awaitable<void> work) {
  asio::co_spawn(loop(), close_when_ending(shared_from_this()), [](const std::exception_ptr& failure) {
    if (failure) std::rethrow_exception(failure);
  });
  set_tick();
  return or_abort(std::move(work));
}

awaitable<void> Role::or_abort(awaitable<void> work) {
  try {
    co_await std::move(work);
    co_return;
  } catch (const Error& error) {
    abort(error);
    if (!failure_) throw;
  } catch (const std::exception& error) {  // Cancelled, or out of memory: there is no waiting for the links.
    abort(running_error("{} was interrupted: {}", name(), error.what()));
    throw;
  }
  co_await until([] { return false; });
}

void Role::abort(const Error& error) {
  if (ending_) return;
  told_peers_ = is_in_job();
  if (told_peers_) events_.record(EventLog::Failure{age(), error.what()});
  for (Peer& peer : peers_) {
    if (told_peers_) peer.send(Abort::of(error));
  }
  drop_out(error);
}

void Role::drop_out(const Error& error) {
  if (ending_) return;
  failure_ = error;
  failed_at_ = uptime_;
  ending_ = true;
  ending_signal_.notify();
}

awaitable<void> Role::finish() {
  ending_ = true;
  ending_signal_.notify();
  return end();
}

awaitable<void> Role::end() {
  return until([this] { return ended_; });
}

awaitable<void> Role::offload(std::function<void()> work) const {
  if (!environment_.has_threads) co_return work();
  asio::thread_pool thread(1);
  co_await run_on(thread, std::move(work));
}

std::string Role::overdue(const std::string& awaited) const {
  return fmt::format("{} has waited {:g} s for {}; look at that process, or raise the wait timeout", name(),
                     seconds(backstop()), awaited);
}

awaitable<void> Role::close_when_ending(std::shared_ptr<Role> role) {
  while (!role->ending_) co_await role->ending_signal_.wait();
  role->close_event_log();
  role->listeners_.clear();
  for (Peer& peer : role->peers_) {
    // A peer answers our Abort with its own. Until then, cutting the link could lose ours, and with it the cause.
    if (role->told_peers_ || !role->failure_) co_await peer.flush(role->told_peers_ && peer.identity());
    if (!peer.identity()) peer.link().fail(running_error("the job has ended"));
    // After a failure, a drain would wait for pushes that will never be applied.
    if (const auto& error = role->failure_) peer.link().fail(*error);
    co_await peer.close();
  }
  role->tick_alarm_.reset();
  role->ended_ = true;
  role->notify();
}

awaitable<void> Role::until(std::function<bool()> ready, Duration limit, std::function<std::string()> complaint) {
  const auto start = uptime_;
  while (failure_ ? !ended_ : !ready()) {
    if (!failure_ && uptime_ - start > limit) abort(Error(complaint()));
    try {
      co_await changed_.wait();
    } catch (const boost::system::system_error&) {
      abort_as_cancelled();
      throw;
    }
  }
  if (failure_) throw Error(*failure_);
}

void Role::abort_as_cancelled() { abort(running_error("{} was cancelled in the middle of an operation", name())); }

void Role::set_tick() {
  tick_alarm_ = environment_.time->set_alarm(tick_time, [this] { tick(); });
}

void Role::tick() {
  const auto now = environment_.time->now();
  const auto gap = now - std::exchange(last_tick_, now);
  const auto elapsed = std::min<Duration>(gap, least_silence / 2);
  if (gap > elapsed) {
    last_pause_ = gap;
    paused_at_ = uptime_;
  }
  if (gap >= least_logged_stall) events_.record(EventLog::Stall{age(), duration_cast<microseconds>(gap)});
  uptime_ += elapsed;
  for (Peer& peer : peers_) {  // A late tick says that the host is busy, and so may its peers be.
    peer.tick(gap, gap > elapsed ? Duration(tick_time) : elapsed, options_.timeouts.silence);
    if (failure_ && uptime_ - failed_at_ > abort_time) peer.link().fail(*failure_);
  }
  if (!ending_) {
    peers_.remove_if([](const Peer& peer) { return peer.ended() && !peer.identity(); });
    on_tick(elapsed);
  }
  if (uptime_ - flushed_at_ >= flush_interval) {
    flushed_at_ = uptime_;
    before_flush();
    events_.flush();
  }
  notify();
  set_tick();
}

std::optional<Error> Role::missed_its_job() const {
  const auto just_ended = uptime_ - paused_at_ < abort_time ? last_pause_ : Duration();
  const auto pause = std::max(just_ended, environment_.time->now() - last_tick_);
  if (pause <= options_.timeouts.silence / 2) return std::nullopt;
  return eviction_error("{} was stopped for {:.0f} s, and the job did not wait", name(), seconds(pause));
}

void Role::spawn(awaitable<void> work) {
  asio::co_spawn(loop(), std::move(work), [role = shared_from_this()](const std::exception_ptr& failure) {
    try {
      if (failure) std::rethrow_exception(failure);
    } catch (const Error& error) {
      role->drop_out(error);
    } catch (const std::exception& error) {
      role->drop_out(Error(error.what()));
    }
    role->notify();
  });
}

void Role::on_control(Peer& peer, Control message) {
  if (peer.identity() && std::holds_alternative<Abort>(message)) {
    if (is_outsider(peer)) throw out_of_turn();
    peer.expect_end();
  }
  // One who has just been dismissed must still hear why.
  if (ending_ || peer.is_dismissed()) return;
  // A stranger may say Hello and nothing else, so nothing that it says can end the job.
  if (std::holds_alternative<Hello>(message) == peer.identity().has_value()) throw out_of_turn();
  if (const auto* failure = std::get_if<Abort>(&message)) return on_peer_abort(peer, failure->error());
  if (const auto* check = std::get_if<TimeCheck>(&message)) return on_time_check(peer, *check);
  on_message(peer, std::move(message));
  notify();
}

void Role::on_chunk(Peer& peer, const Header& header, Lease lease) {
  if (!peer.identity()) throw out_of_turn();
  if (!ending_) on_table_message(peer, header, std::move(lease));
}

void Role::on_table_message(Peer& /*peer*/, const Header& /*header*/, Lease /*lease*/) { throw out_of_turn(); }

void Role::on_lost(Peer& peer, const Error& error) {
  if (peer.identity() && !ending_) on_peer_lost(peer, error);
}

void Role::on_peer_lost(Peer& /*peer*/, const Error& error) {
  abort(running_error("{}; look at that process and its host", error.what()));
}

}  // namespace paceline

#pragma once

#include <functional>
#include <list>

#include <paceline/options.hpp>
#include <paceline/servers.hpp>

#include "runtime/telemetry/clock_offset.hpp"
#include "runtime/wire/advertising.hpp"
#include "runtime/wire/peer.hpp"
#include "transport/network.hpp"

namespace paceline {

class Role;

/// All that a role knows of the world. A test hands it virtual time and simulated links.
struct Environment {
  boost::asio::io_context& loop;
  std::shared_ptr<TimeSource> time;
  std::shared_ptr<Network> network;
  bool has_threads = true;
  std::string process;  ///< See Hello.
  std::string host;     ///< See HostSlot.
  /// Told of one that starts on this loop.
  std::function<void(const std::weak_ptr<Role>&)> on_leading;
};

/// Throws Error if no role could run with them.
[[nodiscard]] Options validated(Options options);

/// The real world, on the calling coroutine's io_context.
awaitable<Environment> host_environment(Options options);

[[nodiscard]] inline double seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

/// What workers, shards and the coordinator share: their peers, deadlines, and one way to end. Once started, a role
/// keeps itself alive until all its links are closed.
class Role : public std::enable_shared_from_this<Role>, protected Peer::Handler {
 public:
  Role(const Role&) = delete;
  Role& operator=(const Role&) = delete;
  virtual ~Role() = default;

  /// Fails the job: tells every peer the cause, and ends. Only the first cause counts.
  void abort(const Error& error);
  /// Ends this role alone. Its peers only see it go.
  void drop_out(const Error& error);

  [[nodiscard]] boost::asio::io_context& loop() const { return environment_.loop; }
  [[nodiscard]] const Environment& environment() const { return environment_; }
  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] const Advertising& advertising() const { return advertising_; }
  [[nodiscard]] std::string name() const { return identity_.name(); }
  void log(Severity severity, std::string_view line) const;
  [[nodiscard]] EventLog& events() { return events_; }
  /// Time as counted by ticks, in which a pause of this whole process (a sleeping laptop) takes almost none.
  [[nodiscard]] Duration uptime() const { return uptime_; }
  /// Since the role was made.
  [[nodiscard]] std::chrono::microseconds age() const;
  /// The same, or zero if there is no event log to take it, since reading the time costs a tenth of a small step.
  [[nodiscard]] Microseconds event_time() const { return events_.is_open() ? age() : Microseconds(); }
  /// Unless the job is traced, these two do not even read the time.
  [[nodiscard]] Microseconds span_start() const { return events_.takes_spans() ? age() : Microseconds(); }
  void record_span(Microseconds start, std::size_t table, ChunkId chunk) {
    if (events_.takes_spans()) events_.record(EventLog::Span{start, age(), table, chunk});
  }

  /// Has the waits below test their conditions again.
  void notify() { changed_.notify(); }
  /// Waits for `ready`. If the job fails first, it throws the cause, once its links are closed. After `limit` it
  /// fails the job with `complaint`.
  awaitable<void> until(std::function<bool()> ready, Duration limit = Duration::max(),
                        std::function<std::string()> complaint = {});
  /// Returns at the next notify() or tick. Unlike until(), which must follow if that was not enough, it takes no frame.
  awaitable<void> next_change() { return changed_.wait(); }
  /// For a wait that has thrown because its coroutine is cancelled.
  void abort_as_cancelled();
  /// As until(), up to backstop().
  awaitable<void> wait_for(std::function<bool()> ready, const std::string& awaited) {
    return until(std::move(ready), backstop(), [this, awaited] { return overdue(awaited); });
  }
  [[nodiscard]] std::string overdue(const std::string& awaited) const;
  /// A worker's own deadline. It comes after the coordinator's, who knows whom to blame, even for a worker that takes
  /// almost the whole timeout between steps and then hangs in one.
  [[nodiscard]] Duration backstop() const {
    return 2 * options().timeouts.wait + options().timeouts.silence + std::chrono::seconds(3);
  }
  /// Runs long or blocking `work` on a thread, so that the loop answers heartbeats meanwhile.
  awaitable<void> offload(std::function<void()> work) const;
  /// Returns when the role has ended in good order, or throws the cause of its failure.
  awaitable<void> end();
  /// Connects, trying again until `patience` is over. Returns null if `is_moot` comes to hold first.
  awaitable<Peer*> reach(Identity whom, std::string address, Transport transport, Duration patience,
                         std::function<bool()> is_moot = {});
  /// Listens until the role ends, and returns the address.
  std::string listen(const Address& address, Transport transport);
  /// For links that are no part of the job, and go to another handler. These two are over TCP.
  std::string listen(const Address& address, Peer::Handler& handler);
  /// Tries once, and throws Error. Returns null if the role has begun to end.
  awaitable<Peer*> dial(std::string address, Peer::Handler& handler);
  /// Whether the host says that nothing listens there. A process that is ending takes a moment to get that far.
  awaitable<bool> is_refused(std::string address);
  /// Runs `work` beside the role's own, and keeps the role alive for that. If it throws, the role drops out.
  void spawn(awaitable<void> work);
  /// Whether this process was just now stopped for so long that the job may have gone on without it.
  [[nodiscard]] std::optional<Error> missed_its_job() const;
  /// Keeps the event log's times aligned with the coordinator's. Call it in each tick, once this role is in the job.
  void check_time(Peer& coordinator);
  [[nodiscard]] Hello hello() const;
  [[nodiscard]] bool ending() const { return ending_; }
  [[nodiscard]] const std::optional<Error>& failure() const { return failure_; }
  void log_transports(const std::vector<const Peer*>& peers) const;

 protected:
  Role(Environment environment, Options options, Identity identity);

  /// Starts the role and runs `work`. Whatever that throws fails the job.
  awaitable<void> start(awaitable<void> work);
  /// Runs `work`, which the other roles count on. Whatever that throws fails the job.
  awaitable<void> or_abort(awaitable<void> work);
  /// Closes every link in good order.
  awaitable<void> finish();

  /// For a late worker or shard, which is told its rank.
  void take_rank(std::uint32_t rank, std::uint32_t threads = 1);
  /// Before the message that lets the coordinator end, since it then reads the logs.
  void close_event_log();
  /// Gives a stranger the place `slots[hello.rank]`, or turns it away with the reason. Returns whether it is in.
  bool admit(Peer& peer, const Hello& hello, std::vector<Peer*>& slots);
  void turn_away(Peer& peer, Identity claimed, std::string_view why);

  /// Any control message but Abort. A stranger's are all Hello.
  virtual void on_message(Peer& peer, Control message) = 0;
  /// A message on a table's lane, from a peer that is in.
  virtual void on_table_message(Peer& peer, const Header& header, Lease lease);
  /// The link to a peer that is in has ended unexpectedly. By default that fails the job.
  virtual void on_peer_lost(Peer& peer, const Error& error);
  /// A peer that is in has failed, and says why. By default so does this role.
  virtual void on_peer_abort(Peer& /*peer*/, const Error& error) { abort(error); }
  /// Whether this role's failure is the job's.
  [[nodiscard]] virtual bool is_in_job() const { return true; }
  /// Whether a peer that is in has no say in the job.
  [[nodiscard]] virtual bool is_outsider(const Peer& /*peer*/) const { return false; }
  virtual void on_tick(Duration /*elapsed*/) {}
  /// Of the event log, a few times a second.
  virtual void before_flush() {}

 private:
  void on_control(Peer& peer, Control message) final;
  void on_chunk(Peer& peer, const Header& header, Lease lease) final;
  void on_lost(Peer& peer, const Error& error) final;

  static awaitable<void> close_when_ending(std::shared_ptr<Role> role);
  std::string listen(const Address& address, Transport transport, Peer::Handler& handler);
  void open_event_log();
  void on_time_check(Peer& peer, const TimeCheck& check);
  void set_tick();
  void tick();

  Environment environment_;
  Options options_;
  Advertising advertising_{options_};
  Identity identity_;
  Instant born_;
  Microseconds born_unix_;
  EventLog events_;
  ClockOffset clock_offset_;
  Signal changed_;
  Signal ending_signal_;
  std::vector<std::unique_ptr<Listener>> listeners_;
  std::list<Peer> peers_;

  Duration uptime_{};
  Instant last_tick_;
  std::unique_ptr<Alarm> tick_alarm_;
  Duration last_pause_{};
  Duration paused_at_{};
  Duration flushed_at_{};
  Duration time_checked_at_{};
  std::weak_ptr<Peer> asked_the_time_;

  std::optional<Error> failure_;
  Duration failed_at_{};
  bool told_peers_ = false;
  bool ending_ = false;
  bool ended_ = false;
};

/// Encodes it once. A peer may be null.
void send_to_all(std::span<Peer* const> peers, const Control& message);
/// If this is a Call or Reply for other workers, readies it to be passed on, and returns those. The coordinator tells
/// the sender of any that are gone.
[[nodiscard]] std::vector<Rank> relayed_to(const Peer& from, Control& message);

/// For a message that the receiver has no use for at this point.
[[nodiscard]] Error out_of_turn();

}  // namespace paceline

#pragma once

#include <map>
#include <random>
#include <set>

#include <paceline/worker.hpp>

#include "runtime/control/coordinator.hpp"
#include "runtime/server/shard.hpp"

namespace paceline::test {

using namespace std::chrono_literals;

/// Runs whole jobs in this process, in virtual time, on the production roles and the production link protocol. Every
/// delay comes from the seed. By default each role has a host of its own, called as the role is: "worker 1", "shard 0".
class Simulation {
 public:
  using Work = std::function<awaitable<void>(Worker&)>;

  explicit Simulation(std::uint64_t seed);
  Simulation(const Simulation&) = delete;
  Simulation& operator=(const Simulation&) = delete;
  ~Simulation();

  /// Starts all roles in a random order, and runs until they have ended. Each worker joins, does `work` and leaves.
  /// Returns the errors that roles ended with, by name.
  std::map<std::string, std::string> run(Options options, const Work& work);
  /// A further worker for the next run.
  void add_guest(Options options, std::string host = "guest", Duration delay = 1s) {
    guests_.push_back({std::move(options), std::move(host), delay});
  }
  /// For a role that is no member, such as a subscriber.
  [[nodiscard]] Environment environment_of(const std::string& host);
  /// Starts a late shard now.
  void add_shard(Options options, const std::string& host);
  /// Has that shard hand its partitions back.
  void ask_to_leave(const std::string& shard);

  /// In the next run, that role is a part of another's process.
  void colocate(const std::string& role, const std::string& host) { hosts_[role] = host; }
  [[nodiscard]] std::string host_of(const std::string& role) const {
    return hosts_.contains(role) ? hosts_.at(role) : role;
  }

  /// Those that are called hosts here are processes, and several may be on one machine.
  [[nodiscard]] std::string machine_of(const std::string& host) const {
    return machines.contains(host) ? machines.at(host) : host;
  }

  /// This role does not start in the next run.
  void leave_out(const std::string& host) { left_out_.insert(host); }

  awaitable<void> sleep(Duration duration);
  [[nodiscard]] Duration random_duration(Duration most);
  [[nodiscard]] Duration elapsed() const { return now_ - Instant(); }

  /// Nothing reaches the host, and none of its alarms rings, for `duration`.
  void freeze(const std::string& host, Duration duration) {
    frozen_until_[host] = std::max(frozen_until_[host], now_ + duration);
  }
  /// Cuts the host's links and has it refuse connections, as the death of its process does.
  void kill(const std::string& host);
  /// Nothing passes between the two any more, and neither is told.
  void cut(const std::string& one, const std::string& other) { cuts_.insert(std::minmax(one, other)); }
  [[nodiscard]] bool is_cut(const std::string& one, const std::string& other) const {
    return !cuts_.empty() && cuts_.contains(std::minmax(one, other));
  }

  /// Runs `action` on `host` after `delay`, or when it thaws.
  void schedule(const std::string& host, Duration delay, std::function<void()> action);

  boost::asio::io_context loop;
  std::mt19937_64 random;
  std::vector<std::string> warnings;
  std::map<std::string, Duration> ended_at;
  std::map<std::string, Error::Outcome> outcomes;  ///< Of the roles that ended with an error.
  /// Whether workers start a shard when they are asked to. It is called "spare 1" and so on.
  bool starts_spares = false;
  int spares = 0;

  /// What the links claim to be.
  Transport transport = Transport::tcp;
  bool is_forwarded = false;

  /// Of all frames and payloads so far.
  std::uint64_t bytes_carried = 0;
  std::uint64_t bytes_between_machines = 0;
  std::map<std::string, std::string> machines;

 private:
  class Host;
  struct Event {
    std::string host;
    std::function<void()> action;
  };
  struct Door {
    std::string host;
    Network::OnLink on_link;
  };
  struct Guest {
    Options options;
    std::string host;
    Duration delay;
  };

  void start(const std::string& name, RoleKind kind, Options options, const Work& work, Duration delay);
  void run_events();

  Instant now_;
  std::multimap<Instant, Event> events_;
  std::map<std::string, Instant> frozen_until_;
  std::map<std::string, Door> doors_;
  std::multimap<std::string, std::weak_ptr<Link>> links_;
  std::map<std::string, std::string> hosts_;
  std::map<std::string, std::weak_ptr<Role>> shards_;
  std::set<std::string> killed_;
  std::uint16_t last_port_ = 1;
  std::set<std::string> left_out_;
  std::vector<Guest> guests_;
  std::set<std::pair<std::string, std::string>> cuts_;
  std::map<std::string, std::string> errors_;
  std::size_t running_ = 0;
};

/// A link between two hosts. As with RDMA, a payload is read when it is delivered, and only then is its sender done.
std::array<std::shared_ptr<Link>, 2> simulated_link(Simulation& simulation, const std::array<std::string, 2>& hosts);

}  // namespace paceline::test

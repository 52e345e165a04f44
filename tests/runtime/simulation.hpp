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
/// delay comes from the seed. Each role has a host of its own, called as the role is: "worker 1", "shard 0".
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
  /// This role does not start in the next run.
  void leave_out(const std::string& host) { left_out_.insert(host); }

  awaitable<void> sleep(Duration duration);
  [[nodiscard]] Duration random_duration(Duration most);
  [[nodiscard]] Duration elapsed() const { return now_ - Instant(); }

  /// Nothing reaches the host, and none of its alarms rings, for `duration`.
  void freeze(const std::string& host, Duration duration) {
    frozen_until_[host] = std::max(frozen_until_[host], now_ + duration);
  }
  /// Cuts the host's links, as the death of its process does.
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
  /// Whether a lost shard is replaced, by one on the host "replacement 1" and so on.
  bool replaces_shards = false;
  int replacements = 0;
  /// Of all frames and payloads so far.
  std::uint64_t bytes_carried = 0;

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

  void start(const std::string& host, RoleKind kind, Options options, const Work& work, Duration delay);
  void run_events();

  Instant now_;
  std::multimap<Instant, Event> events_;
  std::map<std::string, Instant> frozen_until_;
  std::map<std::string, Door> doors_;
  std::multimap<std::string, std::weak_ptr<Link>> links_;
  std::set<std::string> left_out_;
  std::vector<Guest> guests_;
  std::set<std::pair<std::string, std::string>> cuts_;
  std::map<std::string, std::string> errors_;
  std::size_t running_ = 0;
};

/// A link between two hosts. As with RDMA, a payload is read when it is delivered, and only then is its sender done.
std::array<std::shared_ptr<Link>, 2> simulated_link(Simulation& simulation, const std::array<std::string, 2>& hosts);

}  // namespace paceline::test

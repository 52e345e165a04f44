#include "tests/runtime/simulation.hpp"

#include <boost/asio/co_spawn.hpp>
#include <gtest/gtest.h>

#include "runtime/client/worker_role.hpp"

namespace paceline::test {
namespace {

constexpr auto longest_job = 2h;
constexpr auto connect_timeout = 5s;

awaitable<void> run_worker(Environment environment, Options options, Simulation::Work work) {
  Worker worker = co_await WorkerRole::join(environment, options);
  co_await work(worker);
  co_await worker.leave();
}

struct FlagAlarm final : Alarm {
  std::shared_ptr<bool> alive = std::make_shared<bool>();
};

}  // namespace

class Simulation::Host final : public TimeSource, public Network {
 public:
  Host(Simulation& world, std::string name) : world_(world), name_(std::move(name)) {}

  [[nodiscard]] Instant now() const override { return world_.now_; }

  std::unique_ptr<Alarm> set_alarm(Duration delay, std::function<void()> ring) override {
    auto alarm = std::make_unique<FlagAlarm>();
    world_.schedule(name_, delay, [alive = std::weak_ptr(alarm->alive), ring = std::move(ring)] {
      if (!alive.expired()) ring();
    });
    return alarm;
  }

  // Port 1 is for tables, so that the names in errors are the same in every run.
  std::unique_ptr<Listener> listen(const Address& address, Transport wanted, OnLink on_link) override {
    Address place{address.host, 1};
    if (address.port == 0 && (wanted == Transport::tcp || world_.doors_.contains(place.text())))
      place.port = ++world_.last_port_;
    world_.doors_[place.text()] = {name_, std::move(on_link)};
    return std::make_unique<OpenDoor>(world_, place);
  }

  awaitable<std::shared_ptr<Link>> connect(Address address, Transport /*transport*/) override {
    const auto host = address.host == "head" ? world_.host_of("the coordinator") : address.host;
    const auto is_out_of_reach = [&] {
      return world_.is_cut(name_, host) || (world_.frozen_until_[host] > world_.now_ && !world_.killed_.contains(host));
    };
    co_await pause(world_.random_duration(1ms));
    for (const auto start = world_.now_; is_out_of_reach() && world_.now_ - start < connect_timeout;)
      co_await pause(100ms);
    if (is_out_of_reach() || world_.killed_.contains(name_)) throw Error("Connection timed out");
    const auto door = world_.doors_.find(address.text());
    if (door == world_.doors_.end() || world_.killed_.contains(host)) throw Refused("Connection refused");
    const auto links = simulated_link(world_, {name_, door->second.host});
    world_.links_.emplace(name_, links[0]);
    world_.links_.emplace(door->second.host, links[1]);
    door->second.on_link(links[1]);
    co_return links[0];
  }

 private:
  awaitable<void> pause(Duration duration) {
    const auto woken = std::make_shared<Signal>(world_.loop);
    world_.schedule(name_, duration, [woken] { woken->notify(); });
    co_await woken->wait();
  }

  struct OpenDoor final : Listener {
    OpenDoor(Simulation& simulation, Address where) : world(simulation), place(std::move(where)) {}
    OpenDoor(const OpenDoor&) = delete;
    OpenDoor& operator=(const OpenDoor&) = delete;
    ~OpenDoor() override { world.doors_.erase(place.text()); }
    [[nodiscard]] Address address() const override { return place; }

    Simulation& world;
    Address place;
  };

  Simulation& world_;
  std::string name_;
};

Simulation::Simulation(std::uint64_t seed) : random(seed) {}
Simulation::~Simulation() = default;

Duration Simulation::random_duration(Duration most) {
  return Duration(static_cast<Duration::rep>(random() % static_cast<std::uint64_t>(most.count() + 1)));
}

void Simulation::schedule(const std::string& host, Duration delay, std::function<void()> action) {
  events_.emplace(now_ + delay, Event{host, std::move(action)});
}

awaitable<void> Simulation::sleep(Duration duration) {
  const auto woken = std::make_shared<Signal>(loop);
  schedule("", duration, [woken] { woken->notify(); });
  co_await woken->wait();
}

void Simulation::kill(const std::string& host) {
  freeze(host, 1h);
  killed_.insert(host);
  for (const auto& [owner, weak] : links_) {
    if (const auto link = weak.lock(); link && owner == host) link->fail(Error("killed"));
  }
}

Environment Simulation::environment_of(const std::string& host) {
  const auto place = std::make_shared<Host>(*this, host);
  return {loop, place, place, false, host, machine_of(host)};
}

void Simulation::add_shard(Options options, const std::string& host) {
  options.rank = Options::next_rank;
  start(host, RoleKind::shard, std::move(options), {}, {});
}

void Simulation::ask_to_leave(const std::string& shard) {
  schedule(host_of(shard), {}, [this, shard] {
    if (const auto role = shards_[shard].lock()) paceline::ask_to_leave(*role);
  });
}

void Simulation::start(const std::string& name, RoleKind kind, Options options, const Work& work, Duration delay) {
  if (left_out_.contains(name)) return;
  ++running_;
  const auto host = host_of(name);
  if (options.coordinator.empty()) options.coordinator = "head:1";
  options.log = [this, host](Severity severity, std::string_view line) {
    if (severity == Severity::warning && !killed_.contains(host)) warnings.emplace_back(line);
    if (std::getenv("PACELINE_VERBOSE") != nullptr) fmt::print("{:9.4f} {}: {}\n", seconds(elapsed()), host, line);
  };
  if (starts_spares) {
    options.start_shard = [this, host](const Options& spare) {
      const auto spare_name = fmt::format("spare {}", ++spares);
      colocate(spare_name, host);
      add_shard(spare, spare_name);
    };
  }
  schedule(host, delay, [=, this] {
    const Environment environment = environment_of(host);
    auto role = kind == RoleKind::worker  ? run_worker(environment, options, work)
                : kind == RoleKind::shard ? run_shard(environment, options, {}, &shards_[name])
                                          : run_coordinator(environment, options, {});
    boost::asio::co_spawn(loop, std::move(role), [this, name](const std::exception_ptr& failure) {
      --running_;
      ended_at[name] = elapsed();
      try {
        if (failure) std::rethrow_exception(failure);
      } catch (const Error& error) {
        errors_[name] = error.what();
        outcomes[name] = error.outcome();
        if (std::getenv("PACELINE_VERBOSE") != nullptr)
          fmt::print("{:9.4f} {} ends: {}\n", seconds(elapsed()), name, error.what());
      }
    });
  });
}

std::map<std::string, std::string> Simulation::run(Options options, const Work& work) {
  start("the coordinator", RoleKind::coordinator, options, work, random_duration(300ms));
  for (const auto kind : {RoleKind::worker, RoleKind::shard}) {
    for (options.rank = 0; options.rank < (kind == RoleKind::worker ? options.workers : options.shards);
         ++options.rank) {
      start(Identity{kind, options.rank}.name(), kind, options, work, random_duration(300ms));
    }
  }
  for (const Guest& guest : guests_) start(guest.host, RoleKind::worker, guest.options, work, guest.delay);
  run_events();
  EXPECT_EQ(running_, 0U) << "the job hangs";
  EXPECT_TRUE(loop.stopped()) << "the job left work on the loop";
  return std::exchange(errors_, {});
}

void Simulation::run_events() {
  while (!events_.empty() && elapsed() < longest_job) {
    auto node = events_.extract(events_.begin());
    now_ = node.key();
    if (const auto thaw = frozen_until_[node.mapped().host]; thaw > now_) {
      node.key() = thaw;
      events_.insert(std::move(node));
      continue;
    }
    node.mapped().action();
    loop.restart();
    loop.poll();
  }
}

}  // namespace paceline::test

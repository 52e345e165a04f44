#include "tests/runtime/simulation.hpp"

#include <boost/asio/co_spawn.hpp>
#include <gtest/gtest.h>

#include "runtime/client/worker_role.hpp"

namespace paceline::test {
namespace {

constexpr auto longest_job = 2h;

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

  std::unique_ptr<Listener> listen(const Address& address, Transport /*transport*/, OnLink on_link) override {
    auto listener = std::make_unique<OpenDoor>(world_, Address{address.host, 1});
    world_.doors_[address.host] = {name_, std::move(on_link)};
    return listener;
  }

  awaitable<std::shared_ptr<Link>> connect(Address address, Transport /*transport*/) override {
    co_await world_.sleep(world_.random_duration(1ms));
    const auto door = world_.doors_.find(address.host);
    if (door == world_.doors_.end()) throw Error("Connection refused");
    const auto links = simulated_link(world_, {name_, door->second.host});
    world_.links_.emplace(name_, links[0]);
    world_.links_.emplace(door->second.host, links[1]);
    door->second.on_link(links[1]);
    co_return links[0];
  }

 private:
  struct OpenDoor final : Listener {
    OpenDoor(Simulation& simulation, Address where) : world(simulation), place(std::move(where)) {}
    OpenDoor(const OpenDoor&) = delete;
    OpenDoor& operator=(const OpenDoor&) = delete;
    ~OpenDoor() override { world.doors_.erase(place.host); }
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
  for (const auto& [owner, weak] : links_) {
    if (const auto link = weak.lock(); link && owner == host) link->fail(Error("killed"));
  }
}

void Simulation::start(const std::string& host, RoleKind kind, Options options, const Work& work, Duration delay) {
  if (left_out_.contains(host)) return;
  ++running_;
  options.coordinator = "head:1";
  options.log = [this](Severity severity, std::string_view line) {
    if (severity == Severity::warning) warnings.emplace_back(line);
  };
  schedule(host, delay, [=, this] {
    const auto place = std::make_shared<Host>(*this, host);
    const Environment environment{loop, place, place, false};
    CoordinatorHooks hooks;
    if (replaces_shards) {
      hooks.replace_shard = [this, options = options](std::uint32_t rank) mutable {
        options.rank = rank;
        start(fmt::format("replacement {}", ++replacements), RoleKind::shard, options, {}, random_duration(20ms));
      };
    }
    auto role = kind == RoleKind::worker  ? run_worker(environment, options, work)
                : kind == RoleKind::shard ? run_shard(environment, options, {})
                                          : run_coordinator(environment, options, hooks);
    boost::asio::co_spawn(loop, std::move(role), [this, host](const std::exception_ptr& failure) {
      --running_;
      ended_at[host] = elapsed();
      try {
        if (failure) std::rethrow_exception(failure);
      } catch (const Error& error) {
        errors_[host] = error.what();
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

#include "runtime/control/pod.hpp"

#include <unistd.h>

#include <future>
#include <set>
#include <thread>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/this_coro.hpp>
#include <boost/asio/use_awaitable.hpp>

#include "runtime/control/status_client.hpp"
#include "transport/interfaces.hpp"

namespace paceline {
namespace {

namespace asio = boost::asio;

// Between two questions to other pods, and between two to the same one.
constexpr std::chrono::milliseconds question_interval{20};
constexpr std::chrono::milliseconds question_pause{250};
constexpr std::chrono::seconds search_warning_time{30};
// Pods that are deleted together get their signals within this of each other.
constexpr std::chrono::seconds termination_spread{1};
constexpr std::chrono::seconds answer_time{2};

class PodServer final : public Role {
 public:
  PodServer(Environment environment, Options options, const Pod& pod)
      : Role(std::move(environment), std::move(options), {RoleKind::client}), pod_(pod) {}

  awaitable<void> run() {
    return start(until([] { return false; }));
  }

 private:
  void on_message(Peer& peer, Control message) override {
    if (!std::holds_alternative<Hello>(message)) throw out_of_turn();
    peer.identify({RoleKind::client}, peer.link().info().remote_host);
    peer.send(pod_.status());
  }
  void on_peer_lost(Peer& peer, const Error& /*error*/) override { peer.dismiss(); }
  [[nodiscard]] bool is_outsider(const Peer& /*peer*/) const override { return true; }

  const Pod& pod_;
};

awaitable<void> answer_pods(Options options, Address address, const Pod& pod,
                            std::shared_ptr<std::promise<void>> opened) {
  std::shared_ptr<PodServer> server;
  try {
    const Environment environment = co_await host_environment(options);
    server = std::make_shared<PodServer>(environment, options, pod);
    server->listen(address, Transport::tcp);
  } catch (const Error& error) {
    co_return opened->set_exception(std::make_exception_ptr(
        input_error("this pod cannot answer the others: {}; PACELINE_POD_PORT moves the port", error.what())));
  }
  opened->set_value();
  co_await server->run();
}

// What a pod said when it was last asked.
struct PodAnswer {
  bool is_pending = false;
  std::chrono::steady_clock::time_point asked_at;
  std::optional<PodStatus> status;
  std::optional<Pod::Found> found;
  std::optional<Error> failure;
};
using PodAnswers = std::shared_ptr<std::vector<PodAnswer>>;

// Each attempt looks the name up again, since a replacement has another address.
awaitable<void> ask_pod(Options options, std::string pod, PodAnswers answers, std::size_t place) {
  PodAnswer answer{.asked_at = std::chrono::steady_clock::now()};
  options.coordinator = pod;
  options.timeouts.join = {};
  try {
    answer.status = co_await ask_pod_status(options, static_cast<std::uint32_t>(place));
    if (const auto known = answer.status->coordinators.find(options.job); known != answer.status->coordinators.end()) {
      Address address = Address::parse(known->second);
      if (address.is_wildcard() || (address.is_numeric() && is_loopback(address.host)))
        address.host = Address::parse(pod).host;
      options.coordinator = address.text();
      const Status status = co_await ask_status(options);
      answer.found = {options.coordinator, status.absent.empty()};
    }
  } catch (const Error& error) {
    answer.failure = error;
  }
  (*answers)[place] = std::move(answer);
}

}  // namespace

Pod& Pod::open(const Launch& launch, const Options& options) {
  std::unique_ptr<Pod> pod(new Pod(launch));
  const Address address{every_address(), Address::parse(launch.pods.at(launch.task)).port};
  const auto opened = std::make_shared<std::promise<void>>();
  std::thread([own = Options{.secret = options.secret}, address, &self = *pod, opened] {
    asio::io_context loop(1);
    asio::co_spawn(loop, answer_pods(own, address, self, opened), asio::detached);
    loop.run();
  }).detach();
  opened->get_future().get();
  return *pod.release();
}

PodStatus Pod::status() const {
  const std::scoped_lock lock(mutex_);
  return status_;
}

void Pod::announce(Options& options) {
  const auto note = [this, job = options.job](const std::string& address) {
    const std::scoped_lock lock(mutex_);
    status_.coordinators[job] = address;
  };
  note(options.coordinator);
  options.on_new_coordinator = note;
}

awaitable<std::optional<Pod::Found>> Pod::find_job(Options options, std::function<bool()> is_moot) {
  const auto executor = co_await asio::this_coro::executor;
  const auto answers = std::make_shared<std::vector<PodAnswer>>(launch_.tasks);
  (*answers)[launch_.task].status.emplace();
  const auto is_in_none = [&](const PodAnswer& answer) {
    return answer.status && !answer.status->coordinators.contains(options.job);
  };
  const auto start = std::chrono::steady_clock::now();
  asio::steady_timer pause(executor);
  bool has_warned = false;
  for (std::size_t turn = 0; !is_moot || !is_moot(); ++turn) {
    std::string trouble = "the first pod has not started it";
    for (const PodAnswer& answer : *answers) {
      if (answer.found) co_return answer.found;
      const std::optional<Error> refusal = answer.failure;
      if (!refusal || refusal->kind() != Error::Kind::input) continue;
      // Either may be the one with the wrong secret, so the other is given the time to ask, and to say so too.
      pause.expires_after(answer_time);
      co_await pause.async_wait(asio::use_awaitable);
      throw Error(refusal.value_or(Error("")));
    }
    if (launch_.task == 0 && std::ranges::all_of(*answers, is_in_none)) co_return Found();
    const auto failed =
        std::ranges::find_if(*answers, [](const PodAnswer& answer) { return answer.failure.has_value(); });
    if (failed != answers->end()) trouble = failed->failure.value_or(Error("")).what();
    const auto now = std::chrono::steady_clock::now();
    if (now - start > options.timeouts.join)
      throw running_error("pod {} found no job in {:g} s: {}", launch_.task, seconds(options.timeouts.join), trouble);
    if (now - start > search_warning_time && options.log && !std::exchange(has_warned, true))
      options.log(Severity::warning, fmt::format("pod {} is still looking for its job: {}", launch_.task, trouble));

    // Every other turn is the first pod's, which is the one to know when a job starts.
    const auto place = turn % 2 == 0 ? 0 : turn / 2 % launch_.tasks;
    PodAnswer& answer = (*answers)[place];
    if (place != launch_.task && !answer.is_pending && now - answer.asked_at > question_pause) {
      answer.is_pending = true;
      asio::co_spawn(executor, ask_pod(options, launch_.pods[place], answers, place), asio::detached);
    }
    pause.expires_after(question_interval);
    co_await pause.async_wait(asio::use_awaitable);
  }
  co_return std::nullopt;
}

awaitable<bool> Pod::can_hand_over(Options options) {
  {
    const std::scoped_lock lock(mutex_);
    status_.is_terminating = true;
  }
  const auto executor = co_await asio::this_coro::executor;
  asio::steady_timer pause(executor, termination_spread);
  co_await pause.async_wait(asio::use_awaitable);

  const auto answers = std::make_shared<std::vector<PodAnswer>>(launch_.tasks, PodAnswer{.is_pending = true});
  (*answers)[launch_.task].is_pending = false;
  for (std::size_t place = 0; place < launch_.tasks; ++place) {
    if (place != launch_.task)
      asio::co_spawn(executor, ask_pod(options, launch_.pods[place], answers, place), asio::detached);
  }
  for (auto turns = answer_time / question_interval; turns > 0 && std::ranges::any_of(*answers, &PodAnswer::is_pending);
       --turns) {
    pause.expires_after(question_interval);
    co_await pause.async_wait(asio::use_awaitable);
  }
  std::size_t staying = 0;
  for (const PodAnswer& answer : *answers) {
    if (answer.status && answer.status->is_terminating) co_return false;
    if (!answer.found) continue;
    options.coordinator = answer.found->coordinator;
    ++staying;
  }
  // One alone could elect no coordinator: a deleted pod's address refuses nothing, and so shows no death.
  if (staying < 2) co_return false;

  options.timeouts.join = {};
  Status status;
  try {
    status = co_await ask_status(options);
  } catch (const Error&) {
    co_return false;
  }
  std::set<std::pair<std::string, std::int64_t>> others;
  std::uint32_t other_workers = 0;
  bool has_shard = false;
  for (const Status::Process& process : status.processes) {
    const bool is_here = process.host == host_name() && process.pid == ::getpid();
    has_shard |= is_here && process.kind == RoleKind::shard;
    if (is_here || process.has_left) continue;
    others.emplace(process.host, process.pid);
    other_workers += process.kind == RoleKind::worker ? 1 : 0;
  }
  co_return others.size() >= 2 && others.size() <= staying&& other_workers >= options.min_workers &&
      (!has_shard || status.outlives_a_shard);
}

}  // namespace paceline

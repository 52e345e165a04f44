#include "runtime/control/status_client.hpp"

#include <fmt/ranges.h>

namespace paceline {
namespace {

class StatusClient final : public Role {
 public:
  StatusClient(Environment environment, Options options)
      : Role(std::move(environment), std::move(options), {RoleKind::client}) {}

  awaitable<void> run(Identity whom, const Control* call) { return start(visit(whom, call)); }

  std::optional<Status> status;
  std::optional<RendezvousResult> result;
  std::optional<PodStatus> pod_status;

 private:
  awaitable<void> visit(Identity whom, const Control* call) {
    const Timeouts& timeouts = options().timeouts;
    Peer* coordinator = co_await reach(whom, options().coordinator, Transport::tcp, timeouts.join);
    coordinator->send(hello());
    if (call != nullptr) coordinator->send(*call);
    co_await until(
        [&] {
          return call != nullptr && std::holds_alternative<RendezvousEntry>(*call) ? result.has_value()
                                                                                   : status || pod_status;
        },
        timeouts.join + timeouts.silence,
        [&] { return fmt::format("{} did not answer in time; look at that process", coordinator->name()); });
    co_await finish();
  }

  void on_message(Peer& peer, Control message) override {
    if (auto* answer = std::get_if<Status>(&message)) {
      status = std::move(*answer);
    } else if (auto* pods = std::get_if<PodStatus>(&message)) {
      pod_status = std::move(*pods);
    } else if (auto* outcome = std::get_if<RendezvousResult>(&message)) {
      result = std::move(*outcome);
      peer.expect_end();
    } else {
      throw out_of_turn();
    }
  }

  [[nodiscard]] bool is_in_job() const override { return false; }
};

awaitable<std::shared_ptr<StatusClient>> visit(Options options, const Control* call,
                                               Identity whom = {RoleKind::coordinator}) {
  const Environment environment = co_await host_environment(options);
  const auto client = std::make_shared<StatusClient>(environment, options);
  co_await client->run(whom, call);
  co_return client;
}

std::string doing(const Status::Process& process) {
  if (process.has_left) return "has left";
  constexpr std::array<std::string_view, 5> names{"between steps", "computing", "waiting", "at a cut", "blocked"};
  const auto name = names.at(static_cast<std::size_t>(process.progress.activity) % names.size());
  return process.progress.seconds < 1 ? std::string(name)
                                      : fmt::format("{} for {:.0f} s", name, process.progress.seconds);
}

}  // namespace

std::vector<std::string> lines_of(const Status& status) {
  std::vector<std::string> lines;
  const auto row = [&](const auto&... cells) {
    auto line = fmt::format(fmt::runtime("{:<12} {:<16} {:>8}  {:<22} {:>9} {:>11} {:>6}  {}"), cells...);
    lines.push_back(line.erase(line.find_last_not_of(' ') + 1));
  };
  row("role", "host", "pid", "address", "clock", "samples", "waits", "now");
  for (const auto& process : status.processes) {
    const auto role =
        process.kind == RoleKind::coordinator ? "coordinator" : Identity{process.kind, process.rank}.name();
    if (process.kind == RoleKind::worker) {
      const ProgressReport& report = process.progress;
      row(role, process.host, process.pid, process.address, report.clock.value, report.samples,
          fmt::format("{:.0f}%", 100 * report.wait_fraction), doing(process));
    } else {
      row(role, process.host, process.pid, process.address, "", "", "", "");
    }
  }
  if (!status.absent.empty()) lines.push_back(fmt::format("the job waits for {}", fmt::join(status.absent, ", ")));
  if (status.lost > 0) lines.push_back(fmt::format("workers lost: {}", status.lost));
  if (status.shards_lost > 0) lines.push_back(fmt::format("shards lost: {}", status.shards_lost));
  if (status.coordinators_lost > 0) lines.push_back(fmt::format("coordinators lost: {}", status.coordinators_lost));
  if (status.absent.empty() && status.without_backup > 0)
    lines.push_back(fmt::format("partitions without a backup: {}", status.without_backup));
  return lines;
}

awaitable<Status> ask_status(Options options) {
  const auto client = co_await visit(options, nullptr);
  co_return client->status.value_or(Status{});
}

awaitable<PodStatus> ask_pod_status(Options options, std::uint32_t pod) {
  const Identity whom{RoleKind::pod, pod};
  const auto client = co_await visit(options, nullptr, whom);
  if (!client->pod_status)
    throw input_error("{} is a coordinator, and no pod; set PACELINE_POD_PORT", options.coordinator);
  co_return client->pod_status.value_or(PodStatus());
}

awaitable<void> ask_to_stop(Options options) {
  const Control message = Stop{};
  co_await visit(options, &message);
}

awaitable<RendezvousResult> join_rendezvous(Options options, RendezvousEntry call) {
  const Control message = call;
  const auto client = co_await visit(options, &message);
  co_return client->result.value_or(RendezvousResult{});
}

}  // namespace paceline

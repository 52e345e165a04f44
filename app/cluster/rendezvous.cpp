#include "app/cluster/rendezvous.hpp"

#include <algorithm>
#include <map>

#include <nlohmann/json.hpp>

#include "runtime/control/rendezvous.hpp"
#include "train/problem.hpp"
#include "transport/interfaces.hpp"

namespace paceline::app {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TaskInfo, host, network, error, folder, shard_threads)

namespace {

using Json = nlohmann::json;

// Returns where it listens.
awaitable<Address> start_coordinator(Roles& roles, Options options, std::string folder) {
  struct Listening {
    explicit Listening(boost::asio::io_context& loop) : signal(loop) {}
    Signal signal;
    std::string address;
  };
  const auto listening = std::make_shared<Listening>(roles.loop());
  try_to_listen(options.coordinator);  // The coordinator's own attempt would come too late to be this one's error.
  const auto listed = folder.empty() ? std::nullopt : std::optional(train::RunFolder(folder));
  roles.start_coordinator(options, listed, [listening](const std::string& address) {
    listening->address = address;
    listening->signal.notify();
  });
  while (listening->address.empty()) co_await listening->signal.wait();
  co_return Address::parse(listening->address);
}

// Throws any task's error.
awaitable<RendezvousResult> exchange(Roles& roles, const Launch& launch, const Options& options, const TaskInfo& info,
                                     TaskList& all) {
  const RendezvousEntry call{launch.task, launch.tasks,
                             Json(info).dump(-1, ' ', false, Json::error_handler_t::replace)};
  const RendezvousResult entries = co_await rendezvous_of_tasks(roles.loop(), options, call);
  all.tasks.clear();
  for (const auto& text : entries.texts) {
    const TaskInfo& task = all.tasks.emplace_back(Json::parse(text).get<TaskInfo>());
    if (!task.error.empty()) throw Error(task.error, Error::Kind::input);
  }
  co_return entries;
}

}  // namespace

std::string address_on(const std::string& interface) {
  return train::blaming("cluster.interface", [&] { return own_addresses(interface).front(); });
}

void try_to_listen(const std::string& address) {
  boost::asio::io_context loop;
  (void)host_network(loop, Secret::of_user(), {})->listen(Address::parse(address), Transport::tcp, {});
}

Site site_of(const train::Job& job) { return {job.cluster.coordinator, job.cluster.address, job.cluster.interface}; }

std::string listening_address(const Site& site, bool on_one_host) {
  if (!site.coordinator.empty()) {
    const Address address = train::blaming("cluster.coordinator", [&] { return Address::parse(site.coordinator); });
    if (address.port == 0) throw input_error("cluster.coordinator is '{}'; write HOST:PORT", site.coordinator);
    return reachable_form(address, on_one_host);
  }
  if (!site.address.empty()) return site.address;
  if (!site.interface.empty()) return address_on(site.interface);
  return on_one_host ? "127.0.0.1" : every_address();
}

std::vector<std::uint32_t> TaskList::across_hosts() const {
  std::map<std::string, std::uint32_t> counts;
  std::vector<std::pair<std::uint32_t, std::uint32_t>> turns;  // Its place on its host, and the task.
  turns.reserve(tasks.size());
  for (std::uint32_t task = 0; task < tasks.size(); ++task) turns.emplace_back(counts[tasks[task].network]++, task);
  std::ranges::sort(turns);
  std::vector<std::uint32_t> order(turns.size());
  std::ranges::transform(turns, order.begin(), [](const auto& turn) { return turn.second; });
  return order;
}

awaitable<TaskList> find_tasks(Roles& roles, Launch launch, Site site, Options options, TaskInfo info) {
  info.host = host_name();
  info.network = network_identity();
  info.shard_threads = options.shard_threads;
  options.job = launch.key;
  try {
    if (!site.interface.empty()) options.address = address_on(site.interface);
  } catch (const Error& error) {
    info.error = error.what();
    site.interface.clear();
  }

  std::optional<Notice> notice;
  if (launch.task == 0) {
    options.coordinator = listening_address(site, launch.on_one_host);
    Address address = co_await start_coordinator(roles, options, info.folder);
    if (site.coordinator.empty()) notice.emplace(launch.key, address);
    if (address.is_wildcard()) address.host = "127.0.0.1";
    options.coordinator = address.text();
  } else if (site.coordinator.empty()) {
    Options heard = options;
    heard.log = roles.log();
    auto search = find_coordinator(roles.loop(), heard, "", "set cluster.coordinator or cluster.interface");
    options.coordinator = co_await std::move(search);
  } else {
    options.coordinator = site.coordinator;
  }

  TaskList all;
  const RendezvousResult entries = co_await exchange(roles, launch, options, info, all);
  if (const auto folder = all.tasks.front().folder; !folder.empty()) {
    std::error_code counts_as_absent;
    if (!std::filesystem::exists(train::RunFolder(folder).job_file(), counts_as_absent)) {
      info.error =
          fmt::format("{} does not see the run folder {}; give an --out that all hosts share", info.host, folder);
    }
    co_await exchange(roles, launch, options, info, all);
  }
  options.shard_threads = all.tasks.front().shard_threads;
  std::vector<std::string> networks(all.tasks.size());
  std::ranges::transform(all.tasks, networks.begin(), &TaskInfo::network);
  options.coordinator = shared_route(networks, entries, launch.task, options.coordinator);
  all.options = options;
  co_return all;
}

}  // namespace paceline::app

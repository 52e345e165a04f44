#include "app/cluster/rendezvous.hpp"

#include "runtime/control/rendezvous.hpp"
#include "train/problem.hpp"
#include "transport/interfaces.hpp"

namespace paceline::app {
namespace {

// Returns where it listens.
awaitable<Address> start_coordinator(Roles& roles, Options options, std::string folder) {
  struct Listening {
    explicit Listening(boost::asio::io_context& loop) : signal(loop) {}
    Signal signal;
    std::string address;
  };
  const auto listening = std::make_shared<Listening>(roles.loop());
  try_to_listen(options.coordinator);  // The coordinator's own attempt would come too late to be this one's error.
  if (!options.metrics.empty()) try_to_listen(options.metrics);
  const auto listed = folder.empty() ? std::nullopt : std::optional(train::RunFolder(folder));
  roles.start_coordinator(options, listed, [listening](const std::string& address) {
    listening->address = address;
    listening->signal.notify();
  });
  while (listening->address.empty()) co_await listening->signal.wait();
  co_return Address::parse(listening->address);
}

}  // namespace

std::string address_on(const std::string& interface) {
  return train::blaming("cluster.interface", [&] { return own_addresses(interface).front(); });
}

void try_to_listen(const std::string& address) {
  boost::asio::io_context loop;
  (void)host_network(loop, {Secret::of_user()}, {})->listen(Address::parse(address), Transport::tcp, {});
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

awaitable<TaskPlace> find_tasks(Roles& roles, Launch launch, Site site, Options options, RendezvousEntry entry,
                                Pod* pod) {
  entry.task = launch.task;
  entry.tasks = launch.tasks;
  options.job = launch.key;
  try {
    if (!site.interface.empty()) options.address = address_on(site.interface);
  } catch (const Error& error) {
    entry.error = error.what();
    site.interface.clear();
  }

  std::optional<Notice> notice;
  if (launch.task == 0) {
    options.coordinator = listening_address(site, launch.on_one_host);
    Address address = co_await start_coordinator(roles, options, entry.folder);
    options.coordinator = address.text();
    if (pod != nullptr) pod->announce(options);
    if (pod == nullptr && site.coordinator.empty()) notice.emplace(address, options);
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

  const RendezvousResult result = co_await rendezvous_of_tasks(roles.loop(), options, entry);
  if (!result.folder.empty()) {
    std::error_code counts_as_absent;
    if (!std::filesystem::exists(train::RunFolder(result.folder).job_file(), counts_as_absent)) {
      entry.error = fmt::format("{} does not see the run folder {}; give an --out that all hosts share", host_name(),
                                result.folder);
    }
    co_await rendezvous_of_tasks(roles.loop(), options, entry);
  }
  if (pod != nullptr) pod->announce(options);
  options.shard_threads = result.shard_threads;
  co_return TaskPlace{result, options};
}

}  // namespace paceline::app

#include "runtime/control/rendezvous.hpp"

#include <algorithm>
#include <fstream>
#include <iterator>
#include <set>
#include <sstream>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_awaitable.hpp>

#include "base/files.hpp"
#include "runtime/control/launch.hpp"
#include "runtime/control/status_client.hpp"
#include "transport/interfaces.hpp"

namespace paceline {
namespace {

namespace asio = boost::asio;
namespace fs = std::filesystem;

constexpr std::chrono::milliseconds notice_interval{50};
// An address that swallows packets holds the next one up for only so many looks.
constexpr int looks_per_address = 5;
// How long the other addresses get once one has refused us, which may be another job's.
constexpr int looks_after_refusal = 60;
constexpr int looks_before_warning = 600;

fs::path file_for(const std::string& key) {
  if (key.empty()) {
    throw input_error(
        "the launcher gives its job no name to find task 0 by; give every task the coordinator's "
        "HOST:PORT as cluster.coordinator, or in Python as address");
  }
  return private_folder() / ("coordinator-" + key);
}

std::string text_of(const fs::path& file) {
  std::error_code only_a_nudge;
  (void)fs::directory_iterator(file.parent_path(), only_a_nudge);  // NFS would go on remembering that it is absent.
  std::ostringstream text;
  text << std::ifstream(file).rdbuf();
  return text.str();
}

struct Search {
  std::set<std::string> trying;
  std::string found;
  std::string trouble;
  std::set<std::string> failed;
  std::string refused_at;
};

awaitable<void> try_address(std::shared_ptr<Search> search, Options options) {
  try {
    (void)co_await ask_status(options);
    if (search->found.empty()) search->found = options.coordinator;
  } catch (const Error& error) {
    search->trouble = error.what();
    search->failed.insert(options.coordinator);
    if (error.kind() == Error::Kind::input) search->refused_at = options.coordinator;
  }
  search->trying.erase(options.coordinator);
}

// Empty if there can be none.
fs::path refusal_stem(const std::string& key) {
  try {
    return file_for(key) += ".refused-";
  } catch (const Error&) {
    return {};
  }
}

// Task 0 answers the rendezvous in place of each task that has left a refusal.
awaitable<void> speak_for_refused(asio::io_context& loop, Options options, std::uint32_t tasks,
                                  std::weak_ptr<void> rendezvous) {
  const auto stem = refusal_stem(options.job);
  asio::steady_timer pause(loop);
  while (!stem.empty() && !rendezvous.expired()) {
    std::error_code ignored;
    for (const auto& entry : fs::directory_iterator(stem.parent_path(), ignored)) {
      if (!entry.path().string().starts_with(stem.string())) continue;
      RendezvousEntry call{.tasks = tasks};
      std::string cause;
      std::getline(std::ifstream(entry.path()) >> call.task >> std::ws, cause);
      call.error = fmt::format("task {} cannot join: {}", call.task, cause);
      if (fs::remove(entry.path(), ignored)) asio::co_spawn(loop, join_rendezvous(options, call), asio::detached);
    }
    pause.expires_after(notice_interval);
    co_await pause.async_wait(asio::use_awaitable);
  }
}

awaitable<void> require_admission(Options options, std::uint32_t task) {
  try {
    (void)co_await ask_status(options);
  } catch (const Error& error) {
    if (const auto stem = refusal_stem(options.job); error.kind() == Error::Kind::input && !stem.empty()) {
      replace_file(
          fmt::format("{}{}", stem.string(), task),
          [&](std::ostream& text) { text << task << ' ' << error.what() << '\n'; }, Sync::none);
    }
    throw;
  }
}

}  // namespace

std::string notice_text(const Address& listening, const Options& options) {
  auto hosts = listening.is_wildcard() ? own_addresses() : std::vector{listening.host};
  if (hosts.empty()) hosts = {"127.0.0.1"};
  auto text = network_identity() + '\n';
  if (const Advertising advertising(options); advertising.is_set()) text += advertising.of(listening.text()) + '\n';
  for (const auto& host : hosts) text += Address{host, listening.port}.text() + '\n';
  return text;
}

// It holds the identity of task 0's network, and then its addresses.
std::vector<std::string> candidates_in(const std::string& notice) {
  std::istringstream text(notice);
  std::string network;
  text >> network;
  std::vector<std::string> addresses{std::istream_iterator<std::string>(text), {}};
  // An address that this host has too, such as a Docker bridge's, would lead back here.
  const auto own = network == network_identity() ? std::vector<std::string>() : own_addresses();
  std::erase_if(addresses, [&](const auto& one) { return std::ranges::count(own, Address::parse(one).host) > 0; });
  return addresses;
}

Notice::Notice(const Address& listening, const Options& options) : file_(file_for(options.job)) {
  try {
    replace_file(file_, [&](std::ostream& text) { text << notice_text(listening, options); }, Sync::none);
  } catch (const Error& error) {
    throw input_error("{}; name the coordinator's address instead", error.what());
  }
}

Notice::~Notice() {
  std::error_code gone_already;
  fs::remove(file_, gone_already);
}

awaitable<std::string> find_coordinator(asio::io_context& loop, Options options, std::string text, std::string remedy) {
  const auto file = text.empty() ? file_for(options.job) : fs::path();
  const auto patience = std::exchange(options.timeouts.join, {});
  const auto search = std::make_shared<Search>();
  search->trouble = "it has no address that this host lacks";
  if (text.empty())
    search->trouble = fmt::format("{} names no address to try; if the hosts share no home folder", file.string());
  asio::steady_timer pause(loop);
  std::size_t next = 0;
  int looks_left = looks_after_refusal;
  for (int look = 0; search->found.empty(); ++look) {
    if (look * notice_interval > patience) {
      throw running_error("task 0 was not found in {:g} s: {}, {}", seconds(patience), search->trouble, remedy);
    }
    const auto candidates = candidates_in(text.empty() ? text_of(file) : text);
    if (!search->refused_at.empty() && (search->failed.size() >= candidates.size() || --looks_left == 0)) {
      co_return search->refused_at;
    }
    if (look == looks_before_warning && options.log) {
      options.log(Severity::warning, fmt::format("still looking for task 0: {}, {}", search->trouble, remedy));
    }
    if (!candidates.empty() && (search->trying.empty() || look % looks_per_address == 0)) {
      options.coordinator = candidates[next++ % candidates.size()];
      if (search->trying.insert(options.coordinator).second) {
        asio::co_spawn(loop, try_address(search, options), [](const std::exception_ptr&) {});
      }
    }
    pause.expires_after(notice_interval);
    co_await pause.async_wait(asio::use_awaitable);
  }
  co_return search->found;
}

awaitable<RendezvousResult> rendezvous_of_tasks(asio::io_context& loop, Options& options, RendezvousEntry call) {
  const auto under_way = std::make_shared<bool>();
  if (call.task == 0) {
    asio::co_spawn(loop, speak_for_refused(loop, options, call.tasks, under_way), asio::detached);
  } else {
    co_await require_admission(options, call.task);
  }
  call.network = network_identity();
  const RendezvousResult result = co_await join_rendezvous(options, call);
  if (!result.error.empty()) throw input_error("{}", result.error);
  if (!result.route.empty())
    options.coordinator = Address{result.route, Address::parse(options.coordinator).port}.text();
  co_return result;
}

std::string reachable_form(Address address, bool on_one_host) {
  if (!on_one_host && address.host != "localhost" && !address.is_numeric() && is_loopback(address.host)) {
    address.host = every_address();
  }
  return address.text();
}

}  // namespace paceline

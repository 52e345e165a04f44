#include "runtime/rendezvous.hpp"

#include <algorithm>
#include <fstream>
#include <iterator>
#include <set>
#include <sstream>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_awaitable.hpp>

#include "base/files.hpp"
#include "runtime/launch.hpp"
#include "runtime/visit.hpp"
#include "transport/interfaces.hpp"

namespace paceline {
namespace {

namespace asio = boost::asio;
namespace fs = std::filesystem;

constexpr std::chrono::milliseconds notice_interval{50};
// An address that swallows packets holds the next one up for only so many looks.
constexpr int looks_per_address = 5;

fs::path file_for(const std::string& key) { return private_folder() / ("coordinator-" + key); }

std::string text_of(const fs::path& file) {
  std::error_code only_a_nudge;
  (void)fs::directory_iterator(file.parent_path(), only_a_nudge);  // NFS would go on remembering that it is absent.
  std::ostringstream text;
  text << std::ifstream(file).rdbuf();
  return text.str();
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

struct Search {
  std::set<std::string> trying;
  std::string found;
  std::string trouble;
};

awaitable<void> try_address(std::shared_ptr<Search> search, Options options) {
  try {
    (void)co_await ask_status(options);
    if (search->found.empty()) search->found = options.coordinator;
  } catch (const Error& error) {
    search->trouble = error.what();
  }
  search->trying.erase(options.coordinator);
}

}  // namespace

std::string notice_text(const Address& listening) {
  auto hosts = listening.is_wildcard() ? own_addresses() : std::vector{listening.host};
  if (hosts.empty()) hosts = {"127.0.0.1"};
  auto text = network_identity() + '\n';
  for (const auto& host : hosts) text += Address{host, listening.port}.text() + '\n';
  return text;
}

Notice::Notice(const std::string& key, const Address& listening) : file_(file_for(key)) {
  try {
    replace_file(file_, [&](std::ostream& text) { text << notice_text(listening); });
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
  for (int look = 0; search->found.empty(); ++look) {
    if (look * notice_interval > patience) {
      throw running_error("task 0 was not found in {:g} s: {}, {}", seconds(patience), search->trouble, remedy);
    }
    const auto candidates = candidates_in(text.empty() ? text_of(file) : text);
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

std::string shared_route(const std::vector<std::string>& networks, const Roll& roll, std::uint32_t task,
                         const std::string& dialled) {
  const auto afar = std::ranges::find_if(networks, [&](const auto& network) { return network != networks.front(); });
  if (networks[task] != networks.front() || afar == networks.end()) return dialled;
  return Address{roll.reached_at[afar - networks.begin()], Address::parse(dialled).port}.text();
}

std::string reachable_form(Address address, bool on_one_host) {
  if (!on_one_host && address.host != "localhost" && !address.is_numeric() && is_loopback(address.host)) {
    address.host = every_address();
  }
  return address.text();
}

}  // namespace paceline

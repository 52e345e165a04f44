#include <map>

#include "bench/cases.hpp"
#include "transport/network.hpp"

namespace paceline::bench {
namespace {

void print_help() {
  std::puts(
      "paceline-bench                      runs every case, between processes of this host\n"
      "paceline-bench --listen=HOST:PORT   is the far side for another host; both need the same secret\n"
      "paceline-bench --connect=HOST:PORT  runs the network cases against that side\n"
      "paceline-bench --plugin=FILE        adds your scheduler to scheduler/ and staleness/; also --plugin-settings\n"
      "\nGoogle Benchmark's flags choose cases and output:");
  benchmark::PrintDefaultHelp();
}

void register_all(const Site& site) {
  for (const auto transport : {Transport::tcp, Transport::shm, Transport::rdma}) {
    if (transport == Transport::shm && !site.remote.empty()) continue;
    try {
      (void)require_transport(transport);
    } catch (const Error& error) {
      fmt::print(stderr, "{} is left out: {}\n", to_string(transport), error.what());
      continue;
    }
    register_round_cases(site, transport);
    register_link_cases(site, transport);
  }
  if (!site.remote.empty()) return;
  register_kernel_cases();
  register_log_cases();
}

int run(int count, char** words) {
  benchmark::Initialize(&count, words, print_help);
  Site site{words[0]};
  std::map<std::string, std::string> flags{
      {"--order", ""}, {"--listen", ""}, {"--connect", ""}, {"--plugin", ""}, {"--plugin-settings", ""}};
  for (int at = 1; at < count; ++at) {
    const std::string word = words[at];
    const auto flag = word.substr(0, word.find('='));
    const auto value = flag != word ? word.substr(flag.size() + 1) : at + 1 < count ? words[++at] : "";
    if (value.empty() || !flags.contains(flag)) {
      throw input_error("cannot make sense of {}; see --help", word);
    }
    if (flag == "--listen") serve_orders(site.program, value);
    if (flag == "--order") {
      const Order order = Order::parse(value);
      (order.task == "echo" ? echo : play_roles)(order);
      return 0;
    }
    flags[flag] = value;
  }
  site.remote = flags["--connect"];
  register_all(site);
  if (site.remote.empty()) register_staleness_cases(flags["--plugin"], flags["--plugin-settings"]);
  return benchmark::RunSpecifiedBenchmarks() > 0 ? 0 : 2;
}

}  // namespace
}  // namespace paceline::bench

int main(int count, char** words) try {
  return paceline::bench::run(count, words);
} catch (const std::exception& error) {
  std::fprintf(stderr, "paceline-bench: %s\n", error.what());
  const auto* ours = dynamic_cast<const paceline::Error*>(&error);
  return ours != nullptr && ours->kind() == paceline::Error::Kind::input ? 2 : 1;
}

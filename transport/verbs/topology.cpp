#include "transport/verbs/topology.hpp"

#include <algorithm>
#include <fstream>
#include <sstream>

namespace paceline::verbs {
namespace {

// Each is more than the hops of any tree.
constexpr std::uint32_t same_host_bridge = 100;
constexpr std::uint32_t same_numa_node = 200;
constexpr std::uint32_t other_numa_node = 300;

// "0-15,32-47"
std::vector<unsigned> parse_cpus(const std::string& list) {
  std::vector<unsigned> cpus;
  std::istringstream text(list);
  for (unsigned first = 0; text >> first; text.ignore()) {
    unsigned last = first;
    if (text.peek() == '-') text.ignore() >> last;
    for (; first <= last; ++first) cpus.push_back(first);
  }
  return cpus;
}

}  // namespace

std::string read_attribute(const std::filesystem::path& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

Location locate(const std::filesystem::path& device) {
  Location location;
  std::error_code absent;
  for (const std::string part : std::filesystem::canonical(device, absent)) {
    const bool is_host_bridge = part.starts_with("pci") && part.find(':') != std::string::npos;
    if (is_host_bridge || !location.pci_path.empty()) location.pci_path.push_back(part);
  }
  if (int node = 0; std::istringstream(read_attribute(device / "numa_node")) >> node) location.numa_node = node;
  location.local_cpus = parse_cpus(read_attribute(device / "local_cpulist"));
  return location;
}

std::uint32_t distance(const Location& card, const Location& gpu, const std::vector<unsigned>& cpus) {
  if (gpu.pci_path.empty()) {
    const bool is_local = std::ranges::find_first_of(card.local_cpus, cpus) != card.local_cpus.end();
    return is_local || card.local_cpus.empty() ? same_numa_node : other_numa_node;
  }
  const auto [to_card, to_gpu] = std::ranges::mismatch(card.pci_path, gpu.pci_path);
  const auto shared = to_card - card.pci_path.begin();
  if (shared > 1) return static_cast<std::uint32_t>((card.pci_path.end() - to_card) + (gpu.pci_path.end() - to_gpu));
  if (shared == 1) return same_host_bridge;
  return card.numa_node == gpu.numa_node ? same_numa_node : other_numa_node;
}

}  // namespace paceline::verbs

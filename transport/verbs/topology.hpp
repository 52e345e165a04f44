#pragma once

#include <filesystem>
#include <string>
#include <vector>

/// How near a card is to a GPU or to some processors, by sysfs.
namespace paceline::verbs {

/// The first line, or nothing if the file cannot be read.
[[nodiscard]] std::string read_attribute(const std::filesystem::path& file);

struct Location {
  /// The host bridge, each bridge below it, and the device. Empty for one that is not on PCI.
  std::vector<std::string> pci_path;
  int numa_node = -1;
  std::vector<unsigned> local_cpus;
};

/// `device` is a device's folder in sysfs, which need not exist.
[[nodiscard]] Location locate(const std::filesystem::path& device);

/// Only the order has a meaning: behind one PCIe switch, by hops; on one host bridge; on one NUMA node; elsewhere.
/// If the GPU's place is not known, it is the distance to `cpus`.
[[nodiscard]] std::uint32_t distance(const Location& card, const Location& gpu, const std::vector<unsigned>& cpus);

}  // namespace paceline::verbs

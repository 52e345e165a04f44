#pragma once

#include <functional>

#include "tests/support/scratch.hpp"
#include "transport/verbs/cards.hpp"

namespace paceline::test {

/// A host's cards and GPUs, with a sysfs in a temporary folder.
class MadeUpHost {
 public:
  struct Card {
    verbs::Port port;
    /// Each entry's address and type. One that is empty is a hole.
    std::vector<std::pair<std::string, std::string>> gids;
    std::string pci_path;
    int numa_node = 0;
    int rate_gbit = 200;
  };

  /// As the kernel lays it out: v1 and v2 of the link-local address, and then of `address`, which is in a /24.
  Card& add_roce(const std::string& name, const std::string& address, const std::string& pci_path = {},
                 int numa_node = 0);
  Card& add_infiniband(const std::string& name, std::uint32_t lid, const std::string& prefix = "fe80::");
  void add_pci_device(const std::string& pci_path, int numa_node);

  /// It borrows this host.
  [[nodiscard]] verbs::Cards cards(RdmaSettings settings = {}, std::uint32_t rank = 0);
  [[nodiscard]] verbs::Offer offer(RdmaSettings settings = {});

  /// Node 0 has processors 0 to 3 and 8 to 11, and node 1 has 4 to 7 and 12 to 15.
  std::vector<unsigned> cpus{0, 4};
  std::function<std::unique_ptr<verbs::Connector>(const verbs::Path&, bool listens)> open;

 private:
  class Provider;

  [[nodiscard]] verbs::Machine machine();

  Scratch sysfs_;
  std::vector<Card> cards_;
  std::vector<verbs::Subnet> subnets_;
};

}  // namespace paceline::test

#include "tests/transport/made_up_host.hpp"

#include <algorithm>
#include <fstream>

#include "base/errors.hpp"
#include "transport/verbs/settings.hpp"

namespace paceline::test {
namespace {

namespace fs = std::filesystem;

void write_line(const fs::path& file, const std::string& line) {
  fs::create_directories(file.parent_path());
  std::ofstream(file) << line << '\n';
}

void link_folder(const fs::path& name, const fs::path& target) {
  fs::create_directories(name.parent_path());
  if (!fs::exists(name)) fs::create_directory_symlink(target, name);
}

verbs::Port port_of(const std::string& name, verbs::Fabric fabric) {
  return {.card = name, .fabric = fabric, .mtu_bytes = 4096, .max_message_bytes = 1 << 30};
}

}  // namespace

class MadeUpHost::Provider final : public verbs::Provider {
 public:
  explicit Provider(MadeUpHost& host) : host_(host) {}

  [[nodiscard]] verbs::ForkSafety fork_safety() const override { return verbs::ForkSafety::kernel; }

  std::vector<std::string> cards() override {
    std::vector<std::string> names;
    for (const Card& card : host_.cards_) {
      if (card.port.number == 1) names.push_back(card.port.card);
    }
    return names;
  }

  std::vector<verbs::Port> ports(const std::string& name) override {
    std::vector<verbs::Port> ports;
    for (const Card& card : host_.cards_) {
      if (card.port.card == name) ports.push_back(card.port);
    }
    return ports;
  }

  bool has_address(const verbs::Port& port, const std::string& address) override {
    return std::ranges::any_of(host_.cards_, [&](const Card& card) {
      return card.port.name() == port.name() && card.gids.back().first == "::ffff:" + address;
    });
  }

  std::unique_ptr<verbs::Connector> open(const verbs::Path& path, std::uint64_t /*nonce*/, bool listens) override {
    return host_.open(path, listens);
  }

 private:
  MadeUpHost& host_;
};

MadeUpHost::Card& MadeUpHost::add_roce(const std::string& name, const std::string& address, const std::string& pci_path,
                                       int numa_node) {
  Card card{.port = port_of(name, verbs::Fabric::roce), .pci_path = pci_path, .numa_node = numa_node};
  for (const auto& gid : {fmt::format("fe80::{}", cards_.size() + 1), "::ffff:" + address}) {
    if (gid != "::ffff:") card.gids.insert(card.gids.end(), {{gid, "IB/RoCE v1"}, {gid, "RoCE v2"}});
  }
  if (!address.empty()) subnets_.push_back({verbs::parse_gid(address), 96 + 24});
  return cards_.emplace_back(card);
}

MadeUpHost::Card& MadeUpHost::add_infiniband(const std::string& name, std::uint32_t lid, const std::string& prefix) {
  Card card{.port = port_of(name, verbs::Fabric::infiniband),
            .gids = {{prefix + std::to_string(lid), "IB/RoCE v1"}, {prefix, ""}}};
  card.port.lid = lid;
  return cards_.emplace_back(card);
}

void MadeUpHost::add_pci_device(const std::string& pci_path, int numa_node) {
  const auto device = sysfs_.path() / "devices" / pci_path;
  write_line(device / "numa_node", std::to_string(numa_node));
  write_line(device / "local_cpulist", numa_node == 0 ? "0-3,8-11" : "4-7,12-15");
  link_folder(sysfs_.path() / "bus/pci/devices" / device.filename(), device);
}

verbs::Machine MadeUpHost::machine() {
  for (const Card& card : cards_) {
    const auto folder = sysfs_.path() / "class/infiniband" / card.port.card;
    const auto port = folder / "ports" / std::to_string(card.port.number);
    write_line(port / "rate", fmt::format("{} Gb/sec (4X HDR)", card.rate_gbit));
    for (std::size_t index = 0; index < card.gids.size(); ++index) {
      const auto& [gid, type] = card.gids[index];
      write_line(port / "gids" / std::to_string(index), gid.empty() ? "0000:0000:0000:0000:0000:0000:0000:0000" : gid);
      write_line(port / "gid_attrs/types" / std::to_string(index), type);
    }
    if (card.pci_path.empty()) continue;
    add_pci_device(card.pci_path, card.numa_node);
    link_folder(folder / "device", sysfs_.path() / "devices" / card.pci_path);
  }
  return {sysfs_.path(), subnets_, cpus};
}

verbs::Cards MadeUpHost::cards(RdmaSettings settings, std::uint32_t rank) {
  return {std::make_unique<Provider>(*this), verbs::completed(std::move(settings)), rank, [this] { return machine(); }};
}

verbs::Offer MadeUpHost::offer(RdmaSettings settings) { return {cards(std::move(settings)).endpoints()}; }

}  // namespace paceline::test

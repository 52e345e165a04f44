// Which ports, GIDs and paths are chosen, on hosts that are made up.

#include "tests/support/expect_error.hpp"
#include "tests/transport/made_up_host.hpp"
#include "transport/verbs/pairing.hpp"
#include "transport/verbs/settings.hpp"

namespace paceline::test {
namespace {

using testing::ElementsAre;
using verbs::Offer;

// The first choices of so many links in turn. The offers go through their wire form.
std::vector<std::string> routes(Offer connecting, const Offer& listening, std::uint32_t links) {
  std::vector<std::string> names;
  for (; connecting.turn < links; ++connecting.turn) {
    const auto pair =
        rank_pairs(verbs::decode_offer(encode(connecting)), verbs::decode_offer(encode(listening))).front();
    names.push_back(connecting.endpoints[pair.connecting].port.card + ">" +
                    listening.endpoints[pair.listening].port.card);
  }
  return names;
}

verbs::Path path_of(const Offer& ours, const Offer& theirs, const RdmaSettings& settings = {}) {
  return path_between(ours.endpoints[0], verbs::decode_offer(encode(theirs)).endpoints[0], settings,
                      verbs::decode_offer(encode(theirs)));
}

class CardChoice : public testing::Test {
 protected:
  // On node 0, a0 and a1 are each behind a switch, and a2 is on another host bridge. a3 is on node 1.
  void add_four_rails() {
    const std::array<std::pair<const char*, int>, 4> places{
        {{"pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:00.0/0000:03:00.0", 0},
         {"pci0000:00/0000:00:02.0/0000:11:00.0/0000:12:00.0/0000:13:00.0", 0},
         {"pci0000:40/0000:40:01.0/0000:41:00.0", 0},
         {"pci0000:80/0000:80:01.0/0000:81:00.0", 1}}};
    for (std::size_t rail = 0; rail < places.size(); ++rail) {
      a.add_roce(fmt::format("a{}", rail), fmt::format("10.0.0.{}", rail + 1), places[rail].first, places[rail].second);
      b.add_roce(fmt::format("b{}", rail), fmt::format("10.0.0.{}", rail + 11));
    }
  }

  MadeUpHost a;
  MadeUpHost b;
};

TEST_F(CardChoice, AWorkerTakesTheCardNearestItsGpu) {
  add_four_rails();
  const auto near = [&](const std::string& pci_path, int numa_node, const std::string& address) {
    a.add_pci_device(pci_path, numa_node);
    return routes(a.offer({.near = address}), b.offer(), 3);
  };
  EXPECT_THAT(near("pci0000:00/0000:00:02.0/0000:11:00.0/0000:12:01.0/0000:1b:00.0", 0, "00000000:1B:00.0"),
              ElementsAre("a1>b1", "a1>b1", "a1>b1"));
  EXPECT_THAT(near("pci0000:00/0000:00:03.0/0000:21:00.0", 0, "0000:21:00.0"), ElementsAre("a0>b0", "a1>b1", "a0>b0"));
  EXPECT_THAT(near("pci0000:60/0000:60:01.0/0000:61:00.0", 0, "0000:61:00.0"), ElementsAre("a0>b0", "a1>b1", "a2>b2"));
  EXPECT_THAT(near("pci0000:c0/0000:c0:01.0/0000:c1:00.0", 1, "0000:c1:00.0"), ElementsAre("a3>b3", "a3>b3", "a3>b3"));
}

TEST_F(CardChoice, WithoutAGpuItTakesThoseOnTheNodesWhereItMayRun) {
  add_four_rails();
  const auto all = ElementsAre("a0>b0", "a1>b1", "a2>b2", "a3>b3");
  EXPECT_THAT(routes(a.offer(), b.offer(), 4), all);
  a.cpus = {13, 15};
  EXPECT_THAT(routes(a.offer(), b.offer(), 2), ElementsAre("a3>b3", "a3>b3"));
  EXPECT_THAT(routes(b.offer(), a.offer(), 2), ElementsAre("b3>a3", "b3>a3"));
  EXPECT_THAT(routes(a.offer({.all_cards = true}), b.offer(), 4), all);
}

TEST_F(CardChoice, OneCardSpreadsItsLinksOverThePeersCards) {
  add_four_rails();
  EXPECT_THAT(routes(a.offer({.cards = "a2"}), b.offer(), 4), ElementsAre("a2>b0", "a2>b1", "a2>b2", "a2>b3"));
}

TEST_F(CardChoice, CardsOnTwoSubnetsArePairedWithinEach) {
  a.add_roce("a0", "10.0.1.1");
  a.add_roce("a1", "10.0.2.1");
  b.add_roce("b0", "10.0.2.2");
  b.add_roce("b1", "10.0.1.2");
  EXPECT_THAT(routes(a.offer(), b.offer(), 2), ElementsAre("a0>b1", "a1>b0"));
  EXPECT_THAT(routes(a.offer(), b.offer({.cards = "b0"}), 2), ElementsAre("a1>b0", "a1>b0"));
}

TEST_F(CardChoice, RoutedRailsComeBeforeASlowCardOnTheSameSubnet) {
  a.add_roce("a0", "10.9.9.1").rate_gbit = 25;
  a.add_roce("a1", "10.1.1.1");
  b.add_roce("b0", "10.9.9.2").rate_gbit = 25;
  b.add_roce("b1", "10.2.1.1");
  EXPECT_THAT(routes(a.offer(), b.offer(), 2), ElementsAre("a1>b1", "a1>b1"));
}

TEST_F(CardChoice, PortsOfDifferentFabricsAreNeverPaired) {
  a.add_infiniband("a0", 5);
  b.add_roce("b0", "");
  b.add_infiniband("b1", 6, "fec0::");
  EXPECT_EQ(error_of([&] { return routes(a.offer(), b.offer(), 1); }),
            "no two RDMA ports can reach each other; one side has a0:1 (fe80::5) on InfiniBand, and the other b0:1 "
            "(fe80::1) on RoCE v2, b1:1 (fec0::6) on InfiniBand");
}

TEST_F(CardChoice, InfinibandGoesByLidAndNeedsNoIpAddress) {
  a.add_infiniband("a0", 5);
  b.add_infiniband("b0", 6).port.mtu_bytes = 2048;
  const auto path = path_of(a.offer(), b.offer(), {.pkey_index = 2, .ack_timeout = 20, .retry_count = 3});
  EXPECT_EQ(path.peer_lid, 6);
  EXPECT_EQ(path.address, "");
  EXPECT_FALSE(path.port.needs_global_header);
  EXPECT_EQ(path.port.mtu_bytes, 2048U);
  EXPECT_THAT((std::array<int, 3>{path.pkey_index, path.ack_timeout, path.retry_count}), ElementsAre(2, 20, 3));
  EXPECT_TRUE(path_of(a.offer(), b.offer(), {.traffic_class = 8}).port.needs_global_header);
  EXPECT_THAT(error_of([&] { return a.offer({.rdma_cm = true}); }), HasSubstr("a0:1 has no IP address"));
}

TEST_F(CardChoice, ASideWithoutAClassTakesItsPeers) {
  add_four_rails();
  Offer theirs = b.offer();
  theirs.traffic_class = 106;
  theirs.service_level = 3;
  EXPECT_EQ(path_of(a.offer(), theirs).traffic_class, 106);
  EXPECT_EQ(path_of(a.offer(), theirs).service_level, 3);
  EXPECT_EQ(path_of(a.offer(), theirs, {.traffic_class = 0}).traffic_class, 0);
}

TEST_F(CardChoice, IwarpGoesThroughRdmaCmWhichTakesNoServiceLevel) {
  a.add_roce("a0", "10.0.0.1").port.fabric = verbs::Fabric::iwarp;
  b.add_roce("b0", "10.0.0.2").port.fabric = verbs::Fabric::iwarp;
  EXPECT_EQ(path_of(a.offer(), b.offer()).peer_address, "10.0.0.2");
  EXPECT_THAT(error_of([&] { return path_of(a.offer(), b.offer(), {.service_level = 1}); }),
              HasSubstr("leave those unset"));
}

TEST_F(CardChoice, TheGidIsRoceV2WithAnIpAddressWhereverItLies) {
  auto& gids = a.add_roce("a0", "10.0.0.1").gids;
  EXPECT_EQ(a.offer().endpoints[0].gid_index, 3U);
  gids.insert(gids.begin() + 2, 100, {});
  gids[2] = {"2001:db8::1", "RoCE v2"};
  EXPECT_EQ(a.offer().endpoints[0].gid_index, 103U);
  EXPECT_EQ(a.offer({.gid_index = 102}).endpoints[0].kind(), "RoCE v1");
  EXPECT_THAT(error_of([&] { return a.offer({.gid_index = 3}); }),
              HasSubstr("a0:1 has no GID at rdma.gid_index 3, and would take 103 by itself"));
}

TEST_F(CardChoice, TheGidOfAnotherContainerIsPassedOver) {
  auto& gids = a.add_roce("a0", "10.0.0.1").gids;
  gids.insert(gids.begin() + 2, {"::ffff:10.0.0.77", "RoCE v2"});
  EXPECT_EQ(a.offer().endpoints[0].name(), "a0:1 (10.0.0.1)");
}

TEST_F(CardChoice, AfterAFailureComeARailAndThenTwoOtherPorts) {
  add_four_rails();
  Offer ours = a.offer();
  Offer theirs = b.offer();
  for (std::uint32_t rail = 0; rail < 4; ++rail) {
    ours.endpoints[rail].distance = rail;
    theirs.endpoints[rail].distance = 3 - rail;
  }
  auto pairs = rank_pairs(ours, theirs);
  pairs.resize(3);
  EXPECT_THAT(pairs, ElementsAre(verbs::Pair{0, 3}, verbs::Pair{0, 0}, verbs::Pair{1, 2}));
}

TEST_F(CardChoice, AFastPortWithNoAddressDoesNotPassOverOneThatHasOne) {
  for (MadeUpHost* host : {&a, &b}) host->add_roce("fast", "").rate_gbit = 400;
  a.add_roce("slow", "10.0.0.1").rate_gbit = 100;
  b.add_roce("slow", "10.0.0.2").rate_gbit = 100;
  EXPECT_THAT(routes(a.offer(), b.offer(), 1), ElementsAre("slow>slow"));
}

TEST_F(CardChoice, PortsThatCannotBeUsedAreLeftOutOrNamed) {
  a.add_roce("efa0", "").port.fabric = verbs::Fabric::datagrams_only;
  a.add_infiniband("ib0", 1).port.state = "init";
  a.add_roce("mlx0", "10.0.0.1").port.state = "down";
  EXPECT_EQ(error_of([&] { return a.offer(); }),
            "no RDMA port can be used: efa0:1 has no reliable connections, like all EFA and usNIC cards, and ib0:1 "
            "waits for a subnet manager, and mlx0:1 is down");
  a.add_roce("mlx0", "10.0.0.2").port.number = 2;
  EXPECT_EQ(a.offer().endpoints.at(0).name(), "mlx0:2 (10.0.0.2)");
  const auto refusal = [&](const std::string& cards) { return error_of([&] { return a.offer({.cards = cards}); }); };
  EXPECT_EQ(refusal("mlx0:1"), "no RDMA port can be used: mlx0:1 is down");
  EXPECT_EQ(refusal("mlx0:3"), "rdma.cards names port 3 of mlx0, which has no such port");
  EXPECT_EQ(refusal("mlx0, mlx"), "rdma.cards names mlx, but this host has only efa0, ib0, mlx0");
}

TEST_F(CardChoice, AMalformedOfferIsRefused) {
  a.add_roce("a0", "10.0.0.1");
  const auto text = encode(a.offer());
  auto without_mtu = a.offer();
  without_mtu.endpoints[0].port.mtu_bytes = 0;
  for (const auto& bad : {std::string(), std::string("0 -1 -1"), text.substr(0, text.rfind(' ')), text + " 1",
                          "0 256" + text.substr(4), encode(without_mtu)}) {
    EXPECT_THAT(error_of([&] { return verbs::decode_offer(bad); }), HasSubstr("malformed")) << bad;
  }
}

TEST(RdmaSettings, TheEnvironmentFillsInWhatIsUnset) {
  ::setenv("PACELINE_RDMA_TRAFFIC_CLASS", "106", 1);
  ::setenv("PACELINE_RDMA_RELAXED_ORDERING", "0", 1);
  EXPECT_EQ(verbs::to_string(verbs::completed({})), "traffic_class = 106, relaxed_ordering = false");
  EXPECT_EQ(verbs::completed({.traffic_class = 0}).traffic_class, 0);
  ::setenv("PACELINE_RDMA_RELAXED_ORDERING", "no", 1);
  EXPECT_EQ(error_of([] { return verbs::completed({}); }),
            "PACELINE_RDMA_RELAXED_ORDERING is 'no', but it must be true, false, 1 or 0");
  ::unsetenv("PACELINE_RDMA_TRAFFIC_CLASS");
  ::unsetenv("PACELINE_RDMA_RELAXED_ORDERING");
}

TEST(RdmaSettings, ABadValueIsNamed) {
  const auto refusal = [](const RdmaSettings& settings) {
    return error_of([&] { return verbs::completed(settings); });
  };
  EXPECT_EQ(refusal({.service_level = 16}), "rdma.service_level is '16', but it must be a whole number from 0 to 15");
  EXPECT_THAT(refusal({.near = "gpu0"}), HasSubstr("must be a PCI address"));
  for (const char* cards : {"a,,b", "a,", "a:0", "a:x", ":1", "^a", "a b"}) {
    EXPECT_THAT(refusal({.cards = cards}), HasSubstr("must be a list of cards")) << cards;
  }
}

}  // namespace
}  // namespace paceline::test

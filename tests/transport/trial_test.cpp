// A fabric on which RDMA connects, but data does not get through.

#include <boost/asio/ip/tcp.hpp>

#include "tests/support/expect_error.hpp"
#include "tests/transport/link_rig.hpp"
#include "tests/transport/made_up_host.hpp"
#include "transport/handshake.hpp"
#include "transport/verbs/verbs_upgrade.hpp"

namespace paceline::test {
namespace {

using boost::asio::ip::tcp;

struct Connected final : verbs::Connector {
  explicit Connected(std::unique_ptr<verbs::QueuePair> connected) : queue_pair(std::move(connected)) {}
  [[nodiscard]] verbs::Greeting greeting() const override { return {}; }
  void connect(const verbs::Greeting& /*peers*/) override {}
  std::unique_ptr<verbs::QueuePair> advance() override { return std::move(queue_pair); }
  [[nodiscard]] int event_descriptor() const override { return -1; }

  std::unique_ptr<verbs::QueuePair> queue_pair;
};

class TrialWrite : public LinkRig {
 protected:
  TrialWrite() {
    fabric = std::make_shared<FakeFabric>(loop, FakeFabric::Settings{});
    host.add_roce("first", "10.0.0.1");
    host.open = [this](const verbs::Path& path, bool listens) {
      before_open(path, listens);
      return std::make_unique<Connected>(fabric->queue_pair(listens ? 1 : 0));
    };
  }

  // Returns the connecting side's error, if any.
  std::string open(Transport setting) {
    tcp::acceptor acceptor(loop, {boost::asio::ip::address_v4::loopback(), 0});
    tcp::socket dialled(loop);
    dialled.connect(acceptor.local_endpoint());
    std::array<std::optional<std::string>, 2> errors;
    spawn(shake(std::move(dialled), setting, a, errors[0]));
    spawn(shake(acceptor.accept(), setting, b, errors[1]));
    run_until([&] { return errors[0] && errors[1]; });
    return errors[0].value_or("");
  }

  awaitable<void> shake(tcp::socket socket, Transport setting, End& end, std::optional<std::string>& error) {
    const auto time = real_time(loop);
    SocketStream stream(std::move(socket), *time);
    auto cards = host.cards(settings);
    const auto make_upgrade = [this, &cards](Transport transport) {
      if (transport == Transport::shm) throw input_error("the peer is on another host");
      return make_verbs_upgrade(loop, cards);
    };
    Handshake handshake(loop, stream, {secret}, make_upgrade, stream.prepare(setting));
    try {
      auto opening = &end == &a ? handshake.connect() : handshake.accept();
      end.link = co_await std::move(opening);
      error = "";
    } catch (const Error& failure) {
      error = failure.what();
    }
  }

  MadeUpHost host;
  RdmaSettings settings;
  std::function<void(const verbs::Path&, bool listens)> before_open = [](const auto& /*path*/, bool /*listens*/) {};
};

TEST_F(TrialWrite, LeavesAWorkingLink) {
  ASSERT_EQ(open(Transport::automatic), "");
  EXPECT_EQ(a.link->info().transport, Transport::rdma);
  start();
  round_trip();
}

TEST_F(TrialWrite, ThatNeverArrivesMovesAutoToTcp) {
  fabric->runs_nothing = true;
  ASSERT_EQ(open(Transport::automatic), "");
  EXPECT_EQ(a.link->info().transport, Transport::tcp);
  EXPECT_THAT(a.link->info().reason, AllOf(HasSubstr("no rdma, as "), HasSubstr("a trial write did not arrive")));
  start();
  round_trip();
}

TEST_F(TrialWrite, ThatLosesItsDataFailsRdma) {
  fabric->loses_writes = true;
  EXPECT_THAT(open(Transport::rdma), HasSubstr("a trial write lost data; compare the MTUs"));
}

TEST_F(TrialWrite, ThatFailsMovesToTheNextPairOfPorts) {
  host.add_roce("second", "10.0.1.1");
  before_open = [this](const verbs::Path& path, bool /*listens*/) { fabric->loses_writes = path.port.card == "first"; };
  ASSERT_EQ(open(Transport::rdma), "");
  EXPECT_THAT(a.link->info().reason,
              AllOf(HasSubstr("(from second:1 (10.0.1.1) to second:1 (10.0.1.1), since from first:1"),
                    HasSubstr("lost data)")));
  start();
  round_trip();
}

TEST_F(TrialWrite, WaitsForAPairThatBothSidesCanOpen) {
  host.add_roce("second", "10.0.1.1");
  for (const bool listener_fails : {false, true}) {
    before_open = [=](const verbs::Path& path, bool listens) {
      if (listens == listener_fails && path.port.card == "first") throw Error("the card is full");
    };
    ASSERT_EQ(open(Transport::rdma), "");
    EXPECT_THAT(a.link->info().reason,
                HasSubstr(listener_fails ? "the peer says: the card is full" : "), the card is full"));
    start();
    round_trip();
    TearDown();
  }
}

TEST_F(TrialWrite, IsNotMadeOnEfaWhereAutoTakesTcp) {
  host.add_roce("efa", "").port.fabric = verbs::Fabric::datagrams_only;
  settings.cards = "efa";
  ASSERT_EQ(open(Transport::automatic), "");
  EXPECT_EQ(a.link->info().transport, Transport::tcp);
  EXPECT_THAT(a.link->info().reason, HasSubstr("efa:1 has no reliable connections"));
}

}  // namespace
}  // namespace paceline::test

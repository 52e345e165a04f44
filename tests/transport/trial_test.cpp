// A fabric on which RDMA connects, but data does not get through.

#include <boost/asio/ip/tcp.hpp>

#include "tests/support/expect_error.hpp"
#include "tests/transport/link_rig.hpp"
#include "transport/handshake.hpp"
#include "transport/verbs/verbs_upgrade.hpp"

namespace paceline::test {
namespace {

using boost::asio::ip::tcp;

class FakeProvider final : public verbs::Provider {
 public:
  explicit FakeProvider(std::shared_ptr<FakeFabric> fabric) : fabric_(std::move(fabric)) {}

  std::vector<verbs::Interface> interfaces() override { return {{"127.0.0.1", "fake"}}; }
  std::unique_ptr<verbs::Connector> listen(const std::string& /*address*/, std::uint64_t /*token*/) override {
    return std::make_unique<Instant>(fabric_->queue_pair(1));
  }
  std::unique_ptr<verbs::Connector> connect(const std::string& /*address*/, std::uint16_t /*port*/,
                                            std::uint64_t /*token*/) override {
    return std::make_unique<Instant>(fabric_->queue_pair(0));
  }

 private:
  struct Instant final : verbs::Connector {
    explicit Instant(std::unique_ptr<verbs::QueuePair> connected) : queue_pair(std::move(connected)) {}
    [[nodiscard]] std::uint16_t port() const override { return 1; }
    [[nodiscard]] int event_descriptor() const override { return -1; }
    std::unique_ptr<verbs::QueuePair> advance() override { return std::move(queue_pair); }

    std::unique_ptr<verbs::QueuePair> queue_pair;
  };

  std::shared_ptr<FakeFabric> fabric_;
};

class TrialWrite : public LinkRig {
 protected:
  TrialWrite() { fabric = std::make_shared<FakeFabric>(loop, FakeFabric::Settings{}); }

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
    const auto make_upgrade = [this](Transport transport) {
      if (transport == Transport::shm) throw input_error("the peer is on another host");
      return make_verbs_upgrade(loop, std::make_shared<FakeProvider>(fabric));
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

}  // namespace
}  // namespace paceline::test

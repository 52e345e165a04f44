#include <algorithm>

#include "tests/runtime/simulation.hpp"
#include "transport/credit_link.hpp"

namespace paceline::test {
namespace {

LinkInfo info_of(const Simulation& world, const std::string& host, const std::string& peer_host) {
  LinkInfo info{world.transport, "simulated", host, peer_host};
  info.is_remote = world.transport != Transport::shm && world.machine_of(host) != world.machine_of(peer_host);
  info.is_forwarded = world.is_forwarded;
  return info;
}

class SimulatedLink final : public CreditLink {
 public:
  SimulatedLink(Simulation& world, const std::string& host, const std::string& peer_host)
      : CreditLink(world.loop, info_of(world, host, peer_host), Landing::read_into_inbox),
        world_(world),
        // Links differ a hundredfold, so that messages on different ones often pass each other.
        slowness_(world.random() % 2 == 0 ? Duration(20us) : Duration(2ms)) {}

  std::weak_ptr<SimulatedLink> peer;

 private:
  struct Packet {
    std::optional<Frame> frame;  // Empty at the end of the stream.
    std::vector<std::byte> payload;
  };

  // Each event carries the oldest packet, so that the link stays ordered whatever the delays are.
  void send(const Done* done) {
    on_the_wire_.push_back(done);
    world_.schedule(info().remote_host, world_.random_duration(slowness_),
                    [self = std::static_pointer_cast<SimulatedLink>(shared_from_this())] { self->carry_one(); });
  }

  void carry_one() {
    if (world_.is_cut(info().local_host, info().remote_host)) return;
    const Done* done = on_the_wire_.front();
    on_the_wire_.pop_front();
    Packet packet;
    if (done != nullptr) {
      if (released_) return;
      const LocalSpan& payload = done->notes.payload;
      packet = {done->notes.frame, {payload.data, payload.data + payload.bytes}};
      ++carried_;
      world_.bytes_carried += sizeof(Frame) + payload.bytes;
      if (world_.machine_of(info().local_host) != world_.machine_of(info().remote_host))
        world_.bytes_between_machines += sizeof(Frame) + payload.bytes;
      wake();
    }
    if (const auto other = peer.lock()) {
      other->arrived_.push_back(std::move(packet));
      other->wake();
    }
  }

  bool transmit() override {
    const bool moved = has_frame();
    while (has_frame()) send(&take_frame());
    return moved;
  }

  bool receive() override {
    const bool moved = carried_ > 0 || !arrived_.empty();
    for (; carried_ > 0; --carried_) frame_sent();
    for (; !arrived_.empty() && !failed(); arrived_.pop_front()) {
      const Packet& packet = arrived_.front();
      if (!packet.frame) {
        on_hang_up();
        continue;
      }
      const auto place = landing_place(*packet.frame);
      std::ranges::copy(packet.payload, place.begin());
      deliver(*packet.frame, place);
    }
    return moved;
  }

  bool await_events() override { return true; }
  [[nodiscard]] bool worth_spinning() const override { return false; }
  RemoteSpan publish(LocalSpan /*span*/) override { return {}; }
  void hang_up() override { send(nullptr); }
  void release() noexcept override {
    released_ = true;
    if (!hung_up()) send(nullptr);
  }

  Simulation& world_;
  Duration slowness_;
  std::deque<const Done*> on_the_wire_;
  std::deque<Packet> arrived_;
  std::size_t carried_ = 0;
  bool released_ = false;
};

}  // namespace

std::array<std::shared_ptr<Link>, 2> simulated_link(Simulation& simulation, const std::array<std::string, 2>& hosts) {
  const auto first = std::make_shared<SimulatedLink>(simulation, hosts[0], hosts[1]);
  const auto second = std::make_shared<SimulatedLink>(simulation, hosts[1], hosts[0]);
  first->peer = second;
  second->peer = first;
  return {first, second};
}

}  // namespace paceline::test

#include "transport/verbs/verbs_upgrade.hpp"

#include <algorithm>

#include "base/close_on_fork.hpp"
#include "base/module.hpp"
#include "transport/address.hpp"
#include "transport/loop/watched_file.hpp"
#include "transport/verbs/trial.hpp"
#include "transport/verbs/verbs_link.hpp"

namespace paceline {
namespace {

// Leaves the handshake time to go on to TCP.
constexpr std::chrono::seconds connect_patience{5};
constexpr std::chrono::milliseconds look_interval{20};

class VerbsUpgrade final : public Upgrade {
 public:
  VerbsUpgrade(boost::asio::io_context& loop, std::shared_ptr<verbs::Provider> provider)
      : loop_(loop), provider_(std::move(provider)), interfaces_(provider_->interfaces()) {}

  awaitable<void> connect(Offer offer) override {
    const Address peer = Address::parse(offer.place);
    connector_ = provider_->connect(peer.host, peer.port, offer.token);
    dialled_ = peer.host;
    co_await meet([] { return false; });
  }

  // The handshake may have come over another card than the RDMA one, as on a cluster with a management network.
  std::string listen(const std::string& local_host, std::uint64_t token) override {
    const auto same = std::ranges::find(interfaces_, local_host, &verbs::Interface::address);
    const auto& host = same != interfaces_.end() ? local_host : interfaces_.front().address;
    connector_ = provider_->listen(host, token);
    return Address{host, connector_->port()}.text();
  }

  awaitable<void> meet(std::function<bool()> peer_gave_up) override {
    const auto deadline = std::chrono::steady_clock::now() + connect_patience;
    for (queue_pair_ = connector_->advance(); !queue_pair_; queue_pair_ = connector_->advance()) {
      const auto now = std::chrono::steady_clock::now();
      if (peer_gave_up()) throw running_error("the peer could not connect over RDMA");
      if (now > deadline) throw running_error("no RDMA connection came about in {} s", connect_patience.count());
      co_await readable_by(loop_, connector_->event_descriptor(), now + look_interval);
    }
  }

  std::string prepare_trial() override {
    trial_ = std::make_unique<verbs::Trial>(*queue_pair_);
    return trial_->word();
  }

  awaitable<void> run_trial(std::string peers_word) override {
    return trial_->run(loop_, std::move(peers_word), !dialled_.empty());
  }

  std::shared_ptr<Link> make_link(int socket, LinkInfo info) override {
    trial_.reset();
    if (!dialled_.empty()) info.reason += fmt::format(" (through {})", dialled_);
    File copy(close_on_fork([socket] { return File::duplicate(socket).release(); }));
    return make_verbs_link(loop_, std::move(queue_pair_), std::move(copy), !dialled_.empty(), std::move(info));
  }

 private:
  boost::asio::io_context& loop_;
  std::shared_ptr<verbs::Provider> provider_;
  std::vector<verbs::Interface> interfaces_;
  std::unique_ptr<verbs::Connector> connector_;
  std::string dialled_;                  // Empty on the listening side.
  std::unique_ptr<verbs::Trial> trial_;  // Its memory outlives the queue pair.
  std::unique_ptr<verbs::QueuePair> queue_pair_;
};

}  // namespace

std::shared_ptr<verbs::Provider> load_verbs() {
  if constexpr (PACELINE_VERBS == 0) throw input_error("this build has no RDMA; configure it with -DPACELINE_VERBS=ON");
  void* entry = nullptr;
  try {
    entry = load_module("verbs", verbs::provider_entry);
  } catch (const Error& error) {
    throw input_error("{}; RDMA needs it, and the packages libibverbs1 and librdmacm1", error.what());
  }
  return std::shared_ptr<verbs::Provider>(reinterpret_cast<verbs::ProviderFactory*>(entry)());
}

std::unique_ptr<Upgrade> make_verbs_upgrade(boost::asio::io_context& loop, std::shared_ptr<verbs::Provider> provider) {
  return std::make_unique<VerbsUpgrade>(loop, std::move(provider));
}

}  // namespace paceline

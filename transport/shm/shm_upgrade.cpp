#include "transport/shm/shm_upgrade.hpp"

#include <random>

#include "transport/shm/local_socket.hpp"
#include "transport/shm/ring.hpp"
#include "transport/shm/shm_link.hpp"

namespace paceline {
namespace {

// Whether two peers share a host is found by trying: host names and addresses mislead in containers.
class ShmUpgrade final : public Upgrade {
 public:
  explicit ShmUpgrade(boost::asio::io_context& loop) : loop_(loop) {}

  awaitable<void> connect(Offer offer) override {
    socket_ = local_socket::connect(offer.place);
    rings_ = Arena::allocate(sizeof(RingPair), Sharing::write);
    if (!local_socket::send(socket_.get(), offer.token, rings_->file().get())) {
      throw running_error("cannot share memory: {}", errno_text());
    }
    co_return;
  }

  std::string listen(const std::string& /*local_host*/, std::uint64_t token) override {
    std::random_device random;
    auto name = fmt::format("paceline-{:08x}{:08x}", random(), random());
    listener_ = local_socket::listen(name);
    token_ = token;
    return name;
  }

  // A Unix socket connects without its listener's help.
  awaitable<void> meet(std::function<bool()> /*peer_gave_up*/) override { co_return; }

  std::string prepare_trial() override { return {}; }

  // Memory that could be passed loses nothing.
  awaitable<void> run_trial(std::string /*peers_word*/) override {
    if (!listener_) co_return;
    socket_ = local_socket::accept(listener_);
    const auto first = local_socket::receive(socket_.get());
    if (!first.file || first.word != token_) throw running_error("another process connected in the peer's place");
    rings_ = Arena::map(first.file, Sharing::write);
  }

  std::shared_ptr<Link> make_link(int /*socket*/, LinkInfo info) override {
    return make_shm_link(loop_, std::move(socket_), std::move(rings_), !listener_, std::move(info));
  }

 private:
  boost::asio::io_context& loop_;
  File listener_;
  File socket_;
  std::shared_ptr<Arena> rings_;
  std::uint64_t token_ = 0;
};

}  // namespace

std::unique_ptr<Upgrade> make_shm_upgrade(boost::asio::io_context& loop) { return std::make_unique<ShmUpgrade>(loop); }

}  // namespace paceline

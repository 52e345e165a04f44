#include "transport/shm/shm_upgrade.hpp"

#include "transport/secret.hpp"
#include "transport/shm/local_socket.hpp"
#include "transport/shm/ring.hpp"
#include "transport/shm/shm_link.hpp"

namespace paceline {
namespace {

// Whether two peers share a host is found by trying: host names and addresses mislead in containers.
class ShmUpgrade final : public Upgrade {
 public:
  explicit ShmUpgrade(boost::asio::io_context& loop) : loop_(loop) {}

  awaitable<std::shared_ptr<Link>> run(Negotiation& negotiation, bool connected, int /*socket*/,
                                       LinkInfo info) override {
    auto meeting = connected ? connect(negotiation) : accept(negotiation);
    co_await std::move(meeting);
    info.is_remote = false;
    co_return make_shm_link(loop_, std::move(socket_), std::move(rings_), connected, std::move(info));
  }

 private:
  awaitable<void> connect(Negotiation& negotiation) {
    const auto token = Secret::random_number();
    socket_ = local_socket::connect(co_await negotiation.exchange());
    rings_ = Arena::allocate(sizeof(RingPair), Sharing::write);
    if (!local_socket::send(socket_.get(), token, rings_->file().get())) {
      throw running_error("cannot share memory: {}", errno_text());
    }
    co_await negotiation.exchange(std::to_string(token));
  }

  // A Unix socket connects without its listener's help.
  awaitable<void> accept(Negotiation& negotiation) {
    const auto name = fmt::format("paceline-{:016x}", Secret::random_number());
    const File listener = local_socket::listen(name);
    co_await negotiation.exchange(name);
    const auto token = co_await negotiation.exchange();
    socket_ = local_socket::accept(listener);
    const auto first = local_socket::receive(socket_.get());
    if (!first.file || std::to_string(first.word) != token) {
      throw running_error("another process connected in the peer's place");
    }
    rings_ = Arena::map(first.file, Sharing::write);
  }

  boost::asio::io_context& loop_;
  File socket_;
  std::shared_ptr<Arena> rings_;
};

}  // namespace

std::unique_ptr<Upgrade> make_shm_upgrade(boost::asio::io_context& loop) { return std::make_unique<ShmUpgrade>(loop); }

}  // namespace paceline

#include "transport/verbs/verbs_upgrade.hpp"

#include <sstream>

#include "base/close_on_fork.hpp"
#include "transport/loop/watched_file.hpp"
#include "transport/secret.hpp"
#include "transport/verbs/pairing.hpp"
#include "transport/verbs/trial.hpp"
#include "transport/verbs/verbs_link.hpp"

namespace paceline {
namespace {

using verbs::Endpoint;

// These leave the handshake time to go on to TCP. A pair that goes through rdma_cm is the last to be tried.
constexpr std::size_t max_pairs_tried = 3;
constexpr std::chrono::seconds connect_patience{5};

class VerbsUpgrade final : public Upgrade {
 public:
  VerbsUpgrade(boost::asio::io_context& loop, verbs::Cards& cards)
      : loop_(loop),
        cards_(cards),
        our_offer_{.endpoints = cards.endpoints(),
                   .traffic_class = cards.settings().traffic_class,
                   .service_level = cards.settings().service_level} {}

  awaitable<std::shared_ptr<Link>> run(Negotiation& negotiation, bool connected, int socket, LinkInfo info) override {
    connected_ = connected;
    if (connected) our_offer_.turn = cards_.take_turn();
    if (const auto failure = co_await negotiation.attempt(exchange_offers(negotiation))) throw Error(*failure);
    const auto route = co_await find_route(negotiation);
    trial_.reset();
    info.rdma_port = port_;
    info.reason += fmt::format(" ({})", route);
    File copy(close_on_fork([socket] { return File::duplicate(socket).release(); }));
    co_return make_verbs_link(loop_, std::move(queue_pair_), std::move(copy), connected, std::move(info));
  }

 private:
  awaitable<void> exchange_offers(Negotiation& negotiation) {
    const auto ours = encode(our_offer_);
    const auto theirs = co_await negotiation.exchange(ours);
    their_offer_ = verbs::decode_offer(theirs);
  }

  // Leaves a queue pair that has passed its trial, or throws why the best pair of ports gave none.
  awaitable<std::string> find_route(Negotiation& negotiation) {
    auto pairs = connected_ ? rank_pairs(our_offer_, their_offer_) : rank_pairs(their_offer_, our_offer_);
    pairs.resize(std::min(pairs.size(), max_pairs_tried));
    std::vector<Error> failures;
    for (const auto& pair : pairs) {
      const Endpoint& ours = our_offer_.endpoints[connected_ ? pair.connecting : pair.listening];
      const Endpoint& theirs = their_offer_.endpoints[connected_ ? pair.listening : pair.connecting];
      port_ = ours.port.name();
      const auto route = fmt::format("from {} to {}", ours.name(), theirs.name());
      const auto failure = co_await negotiation.attempt(connect(negotiation, ours, theirs));
      if (!failure && failures.empty()) co_return route;
      if (!failure) co_return fmt::format("{}, since {}", route, cause_of(failures.front()));
      failures.emplace_back(fmt::format("{}, {}", route, failure->what()), failure->kind());
      queue_pair_.reset();
      trial_.reset();
      if (ours.uses_cm) break;
    }
    throw Error(failures.front());
  }

  static std::string_view cause_of(const Error& error) {
    const std::string_view text = error.what();
    return text.substr(0, text.find(';'));
  }

  awaitable<void> connect(Negotiation& negotiation, const Endpoint& ours, const Endpoint& theirs) {
    const auto path = path_between(ours, theirs, cards_.settings(), their_offer_);
    const auto connector = cards_.provider().open(path, Secret::random_number(), !connected_);
    verbs::Greeting greeting = connector->greeting();
    std::istringstream words(co_await negotiation.exchange(fmt::format("{} {}", greeting.number, greeting.nonce)));
    if (!(words >> greeting.number >> greeting.nonce)) throw running_error("the peer's RDMA greeting is malformed");
    connector->connect(greeting);
    const auto deadline = std::chrono::steady_clock::now() + connect_patience;
    for (queue_pair_ = connector->advance(); !queue_pair_; queue_pair_ = connector->advance()) {
      if (std::chrono::steady_clock::now() >= deadline) {
        throw running_error("no RDMA connection came about in {} s", connect_patience.count());
      }
      co_await readable_by(loop_, connector->event_descriptor(), deadline);
    }
    trial_ = std::make_unique<verbs::Trial>(*queue_pair_);
    const auto peers_word = co_await negotiation.exchange(trial_->word());
    co_await trial_->run(loop_, peers_word, connected_);
  }

  boost::asio::io_context& loop_;
  verbs::Cards& cards_;
  verbs::Offer our_offer_;
  verbs::Offer their_offer_;
  bool connected_ = false;
  std::string port_;
  std::unique_ptr<verbs::Trial> trial_;  // Its memory outlives the queue pair.
  std::unique_ptr<verbs::QueuePair> queue_pair_;
};

}  // namespace

std::unique_ptr<Upgrade> make_verbs_upgrade(boost::asio::io_context& loop, verbs::Cards& cards) {
  return std::make_unique<VerbsUpgrade>(loop, cards);
}

}  // namespace paceline

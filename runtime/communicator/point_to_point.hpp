#pragma once

#include <list>
#include <map>

#include "runtime/communicator/connection.hpp"

namespace paceline::communication {

/// A Communicator's sends and receives, matched by rank and tag in the order of their calls. A send makes an *offer*.
/// A small message travels within that, and any other once a receive has *accepted* it, so no tag holds up another.
class PointToPoint {
 public:
  explicit PointToPoint(Members& members) : members_(members), ranks_(members.size()) {}

  /// These three throw Error if a request cannot go on.
  void push(const RequestPointer& request);
  void advance(std::uint32_t rank);
  void advance();

  [[nodiscard]] bool is_idle() const { return unfinished_.empty(); }
  /// Those that are not done, once the links are closed.
  [[nodiscard]] std::vector<RequestPointer> take_all();

 private:
  struct Offer {
    std::uint32_t rank = 0;
    Envelope envelope;
    std::string payload;  // A small message, and then the sender's call.
  };
  struct Accepted {
    Request* request = nullptr;
    std::uint64_t number = 0;
  };
  // The first of each queue is the one that its channel is busy with, if it is.
  struct WithRank {
    std::deque<Request*> to_offer;
    std::string offer;
    std::uint64_t offers_made = 0;
    std::map<std::uint64_t, Request*> offered;
    std::deque<Accepted> to_send;
    std::deque<std::uint64_t> to_accept;
    std::deque<Accepted> to_receive;
    bool is_offering = false;
    bool is_sending = false;
    bool is_receiving = false;
  };

  void make_offers(WithRank& with, Channel& offers);
  void send_messages(WithRank& with, Connection& connection);
  void receive_messages(std::uint32_t rank, Connection& connection);
  void on_offer(Offer offer);
  void accept(const Offer& offer, Request& receive);
  void send_to_self(Request& send);
  void on_loss(std::uint32_t rank, const Error& loss);
  void finish(Request& request);

  Members& members_;
  std::vector<WithRank> ranks_;
  std::map<Request*, RequestPointer> unfinished_;
  std::list<Request*> unmatched_receives_;
  std::list<Offer> unmatched_offers_;
  bool holds_offers_back_ = false;
};

}  // namespace paceline::communication

#include "runtime/communicator/point_to_point.hpp"

#include <algorithm>

#include "runtime/wire/role.hpp"

namespace paceline::communication {
namespace {

// Beyond these, which take at most 72 MiB, senders wait for receives.
constexpr std::size_t max_unmatched_offers = 16384;

std::string offer_of(const Request& send, bool with_message) {
  std::string payload(reinterpret_cast<const char*>(send.inputs[0].data()), with_message ? send.inputs[0].size() : 0);
  return payload.append(send.call, 0, max_call_bytes);
}

bool matches(const Request& receive, std::uint32_t rank, std::int64_t tag) {
  return receive.tag == tag && (receive.root == rank || receive.root == Request::any_rank);
}

}  // namespace

void PointToPoint::push(const RequestPointer& request) {
  unfinished_[request.get()] = request;
  if (request->kind == Request::Kind::send) {
    if (request->root == members_.rank) return send_to_self(*request);
    ranks_[request->root].to_offer.push_back(request.get());
  } else if (const auto offer = std::ranges::find_if(
                 unmatched_offers_, [&](const Offer& one) { return matches(*request, one.rank, one.envelope.tag); });
             offer != unmatched_offers_.end()) {
    accept(*offer, *request);
    unmatched_offers_.erase(offer);
  } else {
    unmatched_receives_.push_back(request.get());
  }
  request->root == Request::any_rank || holds_offers_back_ ? advance() : advance(request->root);
}

void PointToPoint::send_to_self(Request& send) {
  on_offer({members_.rank, {0, send.signature, 0, send.tag, send.inputs[0].size()}, offer_of(send, true)});
  finish(send);
}

void PointToPoint::advance() {
  holds_offers_back_ = false;
  for (std::uint32_t rank = 0; rank < members_.size(); ++rank) advance(rank);
}

void PointToPoint::advance(std::uint32_t rank) {
  Connection* connection = members_.connections[rank].get();
  if (connection == nullptr) return;
  make_offers(ranks_[rank], connection->channels[Connection::offers]);
  send_messages(ranks_[rank], *connection);
  receive_messages(rank, *connection);
  if (connection->loss) on_loss(rank, *connection->loss);
}

void PointToPoint::make_offers(WithRank& with, Channel& offers) {
  while (!with.to_offer.empty() && !offers.is_sending() && !offers.has_lost_a_piece()) {
    Request& send = *with.to_offer.front();
    const bool is_eager = send.inputs[0].size() <= eager_bytes;
    if (std::exchange(with.is_offering, !with.is_offering)) {
      with.to_offer.pop_front();
      if (is_eager) finish(send);
      continue;
    }
    if (!is_eager) with.offered[with.offers_made] = &send;
    with.offer = offer_of(send, is_eager);
    offers.begin_send({with.offers_made++, send.signature, 0, send.tag, send.inputs[0].size()},
                      std::as_writable_bytes(std::span(with.offer)));
    offers.send_pieces();
  }
}

void PointToPoint::send_messages(WithRank& with, Connection& connection) {
  Channel& accepts = connection.channels[Connection::accepts];
  // An accept may pass the news that its offer has left.
  const auto is_being_offered = [&](std::uint64_t number) {
    return with.is_offering && number + 1 == with.offers_made;
  };
  for (; accepts.next_envelope() != nullptr; accepts.take_piece()) {
    if (is_being_offered(accepts.next_envelope()->number)) break;
    const auto offer = with.offered.extract(accepts.next_envelope()->number);
    if (!offer) throw out_of_turn();
    with.to_send.push_back({offer.mapped(), offer.key()});
  }
  Channel& messages = connection.channels[Connection::messages];
  while (!with.to_send.empty()) {
    const auto [send, number] = with.to_send.front();
    if (!std::exchange(with.is_sending, true)) messages.begin_send({number}, send->inputs[0]);
    messages.send_pieces();
    if (messages.is_sending()) return;
    with.is_sending = false;
    with.to_send.pop_front();
    finish(*send);
  }
}

void PointToPoint::receive_messages(std::uint32_t rank, Connection& connection) {
  WithRank& with = ranks_[rank];
  Channel& offers = connection.channels[Connection::offers];
  while (offers.next_envelope() != nullptr && unmatched_offers_.size() < max_unmatched_offers) {
    const auto payload = offers.next_piece();
    Offer offer{rank, *offers.next_envelope(), {reinterpret_cast<const char*>(payload.data()), payload.size()}};
    offers.take_piece();
    on_offer(std::move(offer));
  }
  holds_offers_back_ |= offers.next_envelope() != nullptr;

  Channel& messages = connection.channels[Connection::messages];
  while (!with.to_receive.empty()) {
    const auto [receive, number] = with.to_receive.front();
    const ByteSpan target = receive->outputs[0];
    if (!std::exchange(with.is_receiving, true)) messages.begin_receive({number, 0, target.size()}, target.data());
    messages.take_pieces();
    if (messages.is_receiving()) break;
    with.is_receiving = false;
    with.to_receive.pop_front();
    finish(*receive);
  }

  Channel& accepts = connection.channels[Connection::accepts];
  for (accepts.send_pieces(); !with.to_accept.empty() && !accepts.has_pieces_to_send(); accepts.send_pieces()) {
    accepts.begin_send({with.to_accept.front()}, {});
    with.to_accept.pop_front();
  }
}

void PointToPoint::on_offer(Offer offer) {
  const auto found = std::ranges::find_if(
      unmatched_receives_, [&](const Request* receive) { return matches(*receive, offer.rank, offer.envelope.tag); });
  if (found == unmatched_receives_.end()) return unmatched_offers_.push_back(std::move(offer));
  Request& receive = **found;
  unmatched_receives_.erase(found);
  accept(offer, receive);
}

void PointToPoint::accept(const Offer& offer, Request& receive) {
  const auto bytes = offer.envelope.offered_bytes;
  const bool has_message = bytes <= eager_bytes || offer.rank == members_.rank;
  if (has_message && offer.payload.size() < bytes) throw out_of_turn();
  if (offer.envelope.signature != receive.signature || bytes != receive.outputs[0].size()) {
    throw mismatch_error(members_.global_ranks[offer.rank], offer.payload.substr(has_message ? bytes : 0),
                         members_.global_ranks[members_.rank], receive.call);
  }
  receive.root = offer.rank;
  if (has_message) {
    std::ranges::copy(std::as_bytes(std::span(offer.payload)).first(bytes), receive.outputs[0].data());
    return finish(receive);
  }
  ranks_[offer.rank].to_accept.push_back(offer.envelope.number);
  ranks_[offer.rank].to_receive.push_back({&receive, offer.envelope.number});
}

// A receive that nothing has matched fails alone, since the script may not mean to wait for it. One from any rank goes
// on while others are there, unless that rank has died.
void PointToPoint::on_loss(std::uint32_t rank, const Error& loss) {
  const auto error_of = [&](const Request& request) {
    if (loss.kind() == Error::Kind::input) return loss;
    return running_error("rank {} cannot finish {}: {}", members_.global_ranks[members_.rank], request.call,
                         loss.what());
  };
  const bool fails_any = !members_.connections[rank]->has_left ||
                         std::ranges::all_of(members_.connections, [](const auto& one) { return !one || one->loss; });
  std::erase_if(unmatched_receives_, [&](Request* receive) {
    if (receive->root != rank && (receive->root != Request::any_rank || !fails_any)) return false;
    receive->error = error_of(*receive);
    finish(*receive);
    return true;
  });
  for (const auto& entry : unfinished_) {
    if (entry.second->root == rank) throw error_of(*entry.second);
  }
}

void PointToPoint::finish(Request& request) {
  const auto entry = unfinished_.extract(&request);
  request.on_done(request);
}

std::vector<RequestPointer> PointToPoint::take_all() {
  std::vector<RequestPointer> requests;
  for (auto& entry : std::exchange(unfinished_, {})) requests.push_back(std::move(entry.second));
  return requests;
}

}  // namespace paceline::communication

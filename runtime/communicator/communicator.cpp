#include "runtime/communicator/communicator.hpp"

#include <algorithm>
#include <bit>

#include <fmt/ranges.h>

namespace paceline::communication {
namespace {

// An address that swallows packets holds the next one up for only so long.
constexpr std::chrono::milliseconds dial_stagger{250};

// A piece fits the second cache. In a large group it is smaller, which bounds the buffers of all links together.
Window window_for(std::uint32_t ranks) {
  return {8, std::clamp<std::uint64_t>((std::uint64_t{1} << 20) / std::bit_ceil(ranks), 32 << 10, 256 << 10)};
}

}  // namespace

struct Communicator::Dialling {
  std::uint32_t rank = 0;
  std::size_t addresses_left = 0;
  std::optional<Error> error;
};

Communicator::Communicator(Environment environment, const Options& options, std::vector<std::uint32_t> global_ranks)
    : Role(std::move(environment), options, {RoleKind::rank, global_ranks.at(options.rank)}),
      members_{options.rank, std::move(global_ranks)} {
  members_.connections.resize(members_.size());
}

awaitable<std::shared_ptr<Communicator>> Communicator::open(Environment environment, Options options,
                                                            std::vector<std::uint32_t> global_ranks) {
  const auto communicator = std::make_shared<Communicator>(std::move(environment), options, std::move(global_ranks));
  co_await communicator->start(communicator->start_listening());
  communicator->spawn(communicator->fail_requests_at_end());
  co_return communicator;
}

awaitable<void> Communicator::start_listening() {
  if (members_.size() > 1) address_ = listen(Address::parse(options().address), options().transport);
  co_return;
}

awaitable<void> Communicator::dial_lower_ranks(std::vector<std::vector<std::string>> addresses) {
  for (std::uint32_t rank = 0; rank < members_.rank; ++rank) {
    const auto dialling = std::make_shared<Dialling>(Dialling{rank, addresses.at(rank).size()});
    if (addresses[rank].empty()) {
      abort(input_error("rank {} has no address that the host of {} lacks; name the interface that joins them",
                        members_.global_ranks[rank], name()));
    }
    for (std::size_t turn = 0; turn < addresses[rank].size(); ++turn) {
      spawn(try_address(dialling, addresses[rank][turn], static_cast<Duration::rep>(turn) * dial_stagger));
    }
  }
  co_await until([this] { return first_unconnected() >= members_.rank; });
}

awaitable<void> Communicator::try_address(std::shared_ptr<Dialling> dialling, std::string address, Duration delay) {
  const auto is_moot = [this, rank = dialling->rank] { return ending() || members_.connections[rank] != nullptr; };
  co_await until([&, start = uptime()] { return is_moot() || uptime() - start >= delay; });
  try {
    const Identity whom{RoleKind::rank, members_.global_ranks[dialling->rank]};
    Peer* peer = co_await reach(whom, address, options().transport, options().timeouts.silence, is_moot);
    if (peer == nullptr) co_return;
    if (is_moot()) co_return peer->cut(running_error("another address has answered"));
    peer->send(Hello{.rank = members_.rank, .job = options().job, .partition = dialling->rank});
    add_connection(dialling->rank, *peer);
  } catch (const Error& error) {
    if (!dialling->error || error.kind() == Error::Kind::input) dialling->error = error;
    if (--dialling->addresses_left == 0) abort(*dialling->error);
  }
}

awaitable<void> Communicator::await_higher_ranks() {
  const auto complaint = [this] {
    return fmt::format("rank {} did not connect to {}", members_.global_ranks[first_unconnected()], name());
  };
  try {
    co_await until([this] { return first_unconnected() == members_.size(); }, options().timeouts.silence, complaint);
  } catch (const Error&) {
    if (!reported_failure_) throw;  // Otherwise quicker ranks have failed in their first call, and so will this one.
  }
  std::vector<const Peer*> peers;
  for (const auto& connection : members_.connections) {
    if (connection) peers.push_back(&connection->peer);
  }
  log_transports(peers);
}

std::uint32_t Communicator::first_unconnected() const {
  std::uint32_t rank = 0;
  while (rank < members_.size() && (rank == members_.rank || members_.connections[rank])) ++rank;
  return rank;
}

void Communicator::add_connection(std::uint32_t rank, Peer& peer) {
  ranks_[&peer] = rank;
  auto& connection = members_.connections[rank];
  connection = std::make_unique<Connection>(peer, window_for(members_.size()), [this, rank] { advance(rank); });
  for (const auto use : {Connection::first_phase, Connection::offers, Connection::accepts}) {
    connection->channels[use].open();
  }
}

void Communicator::on_message(Peer& peer, Control message) {
  if (const auto* mismatch = std::get_if<Mismatch>(&message)) {
    return abort(collectives_.on_mismatch(ranks_.at(&peer), *mismatch));
  }
  const auto* hello = std::get_if<Hello>(&message);
  if (hello == nullptr) throw out_of_turn();
  if (hello->job != options().job || hello->partition != members_.rank || hello->rank <= members_.rank ||
      hello->rank >= members_.size() || members_.connections[hello->rank]) {
    return turn_away(peer, {RoleKind::rank, hello->rank}, "it belongs to another group");
  }
  peer.identify({RoleKind::rank, members_.global_ranks[hello->rank]}, peer.link().info().remote_host);
  add_connection(hello->rank, peer);
}

Channel* Communicator::channel_of(const Peer& peer, Lane lane) const {
  const auto rank = ranks_.find(&peer);
  if (rank == ranks_.end() || lane < lane_of_table(0) || table_of_lane(lane) >= Connection::uses) return nullptr;
  return &members_.connections[rank->second]->channels[table_of_lane(lane)];
}

ByteSpan Communicator::place_for(Peer& peer, const Header& header, std::size_t bytes) {
  const Channel* channel = channel_of(peer, header.lane);
  return channel == nullptr || ending() ? ByteSpan() : channel->place_for(header, bytes);
}

void Communicator::on_table_message(Peer& peer, const Header& header, Lease lease) {
  Channel* channel = channel_of(peer, header.lane);
  if (channel == nullptr) throw out_of_turn();
  channel->on_piece(header, std::move(lease));
  advance(ranks_.at(&peer));
}

void Communicator::on_peer_lost(Peer& peer, const Error& error) {
  Connection& connection = *members_.connections[ranks_.at(&peer)];
  connection.loss = running_error("{}; look at that process", error.what());
  connection.has_left = std::string_view(error.what()).ends_with(closed_by_peer);
  advance(ranks_.at(&peer));
}

void Communicator::on_peer_abort(Peer& peer, const Error& error) {
  if (!reported_failure_) reported_failure_.emplace(error, collectives_.number());
  const auto rank = ranks_.at(&peer);
  members_.connections[rank]->loss = error;
  if (collectives_.current() == nullptr || collectives_.needs(rank)) abort(error);
}

void Communicator::submit(RequestPointer request) {
  if (has_ended_) return fail_request(*request);
  if (!request->is_collective() && ending()) return collectives_.push(std::move(request));  // To fail with the rest.
  if (!request->is_collective()) return or_fail([&] { point_to_point_.push(request); });
  collectives_.push(std::move(request));
  or_fail([this] { collectives_.advance(); });
}

void Communicator::advance(std::uint32_t rank) {
  or_fail([this, rank] {
    collectives_.advance();
    point_to_point_.advance(rank);
  });
}

void Communicator::or_fail(const std::function<void()>& work) {
  if (ending()) return;
  try {
    work();
  } catch (const Error& error) {
    abort(reported_failure_ ? reported_failure_->first : error);
  } catch (const std::bad_alloc&) {
    abort(running_error("{} has run out of memory", name()));
  }
  if (reported_failure_ && collectives_.number() > reported_failure_->second) abort(reported_failure_->first);
}

Error Communicator::timeout_error(const Request& request, double seconds) const {
  if (const auto& cause = failure()) return *cause;
  const Request* stuck =
      request.is_collective() && collectives_.current() != nullptr ? collectives_.current() : &request;
  auto ranks = request.is_collective() ? collectives_.awaited_ranks() : std::vector{request.root};
  std::vector<std::string> names;
  names.reserve(ranks.size());
  for (const auto rank : ranks) {
    names.push_back(rank == Request::any_rank ? "any rank" : fmt::format("rank {}", members_.global_ranks[rank]));
  }
  return running_error("the timeout of {:g} s has passed: {} waits in {} for {}; look there, or raise the timeout",
                       seconds, name(), stuck->call, fmt::join(names, ", "));
}

awaitable<void> Communicator::close() {
  if (collectives_.current() != nullptr || !point_to_point_.is_idle()) {
    drop_out(running_error("{} has closed its group", name()));
  }
  for (const auto& connection : members_.connections) {
    for (std::size_t use = 0; connection && use < Connection::uses; ++use) connection->channels[use].drop_pieces();
  }
  try {
    co_await finish();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the requests have it.
  }
  while (!has_ended_) co_await requests_ended_.wait();
}

// Only when the links are closed is the requests' memory free.
awaitable<void> Communicator::fail_requests_at_end() {
  try {
    co_await end();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is failure().
  }
  has_ended_ = true;
  for (const auto& request : collectives_.take_all()) fail_request(*request);
  for (const auto& request : point_to_point_.take_all()) fail_request(*request);
  requests_ended_.notify();
}

void Communicator::fail_request(Request& request) const {
  request.error = failure().value_or(input_error("{} was called on a group that has been destroyed", request.call));
  request.on_done(request);
}

}  // namespace paceline::communication

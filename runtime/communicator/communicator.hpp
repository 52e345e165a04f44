#pragma once

#include "runtime/communicator/collective_queue.hpp"
#include "runtime/communicator/point_to_point.hpp"
#include "runtime/wire/role.hpp"

namespace paceline::communication {

/// A fixed set of ranks with a link between every two, and no coordinator: what a torch.distributed group needs.
/// A request that cannot be done fails the communicator, on all its ranks. A lost rank fails only what needs it.
class Communicator final : public Role {
 public:
  /// Listens at `options.address`. `options.rank` is this one's place among `global_ranks`.
  static awaitable<std::shared_ptr<Communicator>> open(Environment environment, Options options,
                                                       std::vector<std::uint32_t> global_ranks);
  Communicator(Environment environment, const Options& options, std::vector<std::uint32_t> global_ranks);

  [[nodiscard]] const std::string& address() const { return address_; }
  /// Before any request, and the same on all ranks: a name for the host of each. See stages_of().
  void set_hosts(const std::vector<std::string>& hosts) { members_.grid = grid_of(hosts); }
  /// Dials each lower rank, at whichever of its addresses answers.
  awaitable<void> dial_lower_ranks(std::vector<std::vector<std::string>> addresses);
  /// Once all have dialled. No request may come before this returns.
  awaitable<void> await_higher_ranks();

  /// The request must have passed validate().
  void submit(RequestPointer request);
  /// Names whom a request that is not done waits for.
  [[nodiscard]] Error timeout_error(const Request& request, double seconds) const;
  /// Requests that are not done fail.
  awaitable<void> close();

 private:
  struct Dialling;

  awaitable<void> start_listening();
  awaitable<void> try_address(std::shared_ptr<Dialling> dialling, std::string address, Duration delay);
  awaitable<void> fail_requests_at_end();
  [[nodiscard]] std::uint32_t first_unconnected() const;
  void add_connection(std::uint32_t rank, Peer& peer);
  [[nodiscard]] Channel* channel_of(const Peer& peer, Lane lane) const;
  void advance(std::uint32_t rank);
  void or_fail(const std::function<void()>& work);
  void fail_request(Request& request) const;

  void on_message(Peer& peer, Control message) override;
  void on_table_message(Peer& peer, const Header& header, Lease lease) override;
  ByteSpan place_for(Peer& peer, const Header& header, std::size_t bytes) override;
  void on_peer_lost(Peer& peer, const Error& error) override;
  void on_peer_abort(Peer& peer, const Error& error) override;

  Members members_;
  std::map<const Peer*, std::uint32_t> ranks_;
  std::string address_;
  CollectiveQueue collectives_{members_};
  PointToPoint point_to_point_{members_};
  // Another rank's. The collective that was under way may still end well, since that rank may have finished it.
  std::optional<std::pair<Error, std::uint64_t>> reported_failure_;
  bool has_ended_ = false;
  Signal requests_ended_{loop()};
};

}  // namespace paceline::communication

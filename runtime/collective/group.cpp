#include "runtime/collective/group.hpp"

#include <algorithm>

namespace paceline {
namespace {

constexpr std::size_t piece_bytes = std::size_t{512} << 10;
constexpr std::size_t pieces_in_flight = 16;

}  // namespace

std::uint32_t Group::place() const {
  return static_cast<std::uint32_t>(std::ranges::lower_bound(view_.members, Rank{role_.options().rank}) -
                                    view_.members.begin());
}

awaitable<void> Group::barrier(std::optional<Arrival> arrival, Duration limit, std::function<std::string()> complaint) {
  awaits_view_ = true;
  while (!mailbox_.empty() && std::get<Epoch>(mailbox_.begin()->first) <= view_.epoch) {
    mailbox_.extract(mailbox_.begin()).mapped().first.reply();
  }
  pieces_sent_.clear();
  pieces_taken_.clear();
  untaken_.clear();
  arrival_ = std::move(arrival);
  on_rejoin();
  return role_.until([this] { return !awaits_view_; }, limit, std::move(complaint));
}

void Group::on_rejoin() {
  if (arrival_) router_.coordinator().send(*arrival_);
}

void Group::on_view(View view) {
  if (!std::exchange(awaits_view_, false) || view.workers < view_.workers ||
      !std::ranges::binary_search(view.members, Rank{role_.options().rank})) {
    throw out_of_turn();
  }
  arrival_.reset();
  view_ = std::move(view);
  survivors_ = view_.members;
  live_workers_ = survivors_.size();
  lost_ = view_.lost;
  router_.on_view(view_);
}

bool Group::on_eviction(Rank rank) {
  if (std::erase(survivors_, rank) == 0) return false;
  ++lost_;
  on_departure({rank});
  return true;
}

void Group::on_departure(const std::vector<Rank>& ranks) {
  router_.on_workers_gone(ranks);
  live_workers_ = router_.workers().size();
}

void Group::begin_collective() {
  if (std::exchange(is_in_collective_, true))
    throw input_error("{} is in a send, receive or reduce; finish that first", role_.name());
}

awaitable<void> Group::send(std::set<std::uint32_t> ranks, std::string_view bytes) {
  begin_collective();
  for (std::size_t at = 0; at < bytes.size() || at == 0; at += piece_bytes) {
    for (; untaken_.size() >= pieces_in_flight; untaken_.pop_front()) {
      for (const auto& ticket : untaken_.front()) co_await router_.wait(ticket);
    }
    std::map<std::uint64_t, std::vector<Identity>> by_number;
    for (const auto rank : ranks) by_number[pieces_sent_[rank]++].push_back({RoleKind::worker, rank});
    for (const auto& [number, receivers] : by_number) {
      Piece piece{number, at + piece_bytes >= bytes.size(), std::string(bytes.substr(at, piece_bytes))};
      untaken_.push_back(router_.start(receivers, std::move(piece)));
    }
  }
  is_in_collective_ = false;
}

// It may come twice, if a link that relayed it is lost.
void Group::on_piece(const Caller& caller, Epoch epoch, Piece piece) {
  if (epoch < view_.epoch || (epoch == view_.epoch && (awaits_view_ || piece.number < pieces_taken_[caller.rank])))
    return caller.reply();
  const std::tuple key{epoch, caller.rank, piece.number};
  mailbox_.insert_or_assign(key, std::pair(caller, std::move(piece)));
}

// A worker that has left cannot send a lost piece again.
awaitable<std::optional<std::string>> Group::receive(Rank sender) {
  begin_collective();
  const auto is_evicted = [&] { return !std::ranges::binary_search(survivors_, sender); };
  const auto is_cut_off = [&] {
    return is_evicted() || (router_.has_lost_a_relay() && !std::ranges::binary_search(router_.workers(), sender));
  };
  const auto awaited = fmt::format("a message from worker {}", sender.value);
  std::optional<std::string> whole = "";
  for (bool is_last = false; !is_last;) {
    const std::tuple key{view_.epoch, sender, pieces_taken_[sender]};
    co_await role_.wait_for([&] { return is_cut_off() || mailbox_.contains(key); }, awaited);
    if (is_evicted() || !mailbox_.contains(key)) {
      whole.reset();
      break;
    }
    const auto [caller, piece] = std::move(mailbox_.extract(key).mapped());
    ++pieces_taken_[sender];
    caller.reply();
    *whole += piece.bytes;
    is_last = piece.is_last;
  }
  is_in_collective_ = false;
  co_return whole;
}

awaitable<Reply> Group::ask_for_reduction() {
  begin_collective();
  Reply reply = co_await router_.finish(router_.start(Identity{RoleKind::coordinator}, Reduce()));
  is_in_collective_ = false;
  if (reply.is_final && reply.texts.size() != 1) throw out_of_turn();
  co_return reply;
}

}  // namespace paceline

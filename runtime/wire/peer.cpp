#include "runtime/wire/peer.hpp"

#include <algorithm>

#include <paceline/options.hpp>

#include "runtime/wire/chunk_message.hpp"

namespace paceline {
namespace {

// A control message starts in a small payload, which needs no arena on any transport. A long one goes on in large
// payloads, for which each side makes room when it first meets one.
struct Fragment {
  std::uint64_t message_bytes = 0;
};
constexpr Window control_window{.slots = 8, .slot_bytes = small_payload_bytes};
constexpr Window bulk_window{.slots = 4, .slot_bytes = std::size_t{256} << 10};
constexpr std::uint64_t least_bulk_bytes = std::uint64_t{16} << 10;
constexpr std::uint64_t max_message_bytes = std::uint64_t{256} << 20;
constexpr std::uint64_t max_stranger_bytes = 4096;
constexpr int heartbeats_per_patience = 10;

}  // namespace

std::string Identity::name() const {
  if (kind == RoleKind::client) return "a client";
  if (rank == Options::next_rank) return fmt::format("a late {}", to_string(kind));
  return kind == RoleKind::coordinator ? "the coordinator" : fmt::format("{} {}", to_string(kind), rank / threads);
}

Peer::Peer(boost::asio::io_context& loop, std::shared_ptr<Link> link, Handler& handler)
    : link_(std::move(link)), handler_(handler), place_(link_->info().remote_host), flushed_(loop) {
  must_outlive_cut = true;  // A role that fails cuts the link once its last message is done.
  link_->open_inbox(control_lane, control_window);
  link_->start(*this);
}

void Peer::identify(Identity identity, std::string place) {
  identity_ = identity;
  place_ = std::move(place);
}

std::string Peer::name() const { return fmt::format("{} ({})", identity_ ? identity_->name() : "a stranger", place_); }

void Peer::dismiss() {
  identity_.reset();
  expect_end();
}

void Peer::send(std::shared_ptr<const std::string> message) {
  if (ended_) return;
  outbox_.push_back(std::move(message));
  if (outbox_.size() == 1) send_fragment();
}

void Peer::send_fragment() {
  const std::string& message = *outbox_.front();
  const bool is_bulk = sent_bytes_ > 0 && message.size() >= least_bulk_bytes;
  const auto bytes =
      std::min<std::size_t>(is_bulk ? bulk_window.slot_bytes : small_payload_bytes, message.size() - sent_bytes_);
  LocalSpan payload{reinterpret_cast<std::byte*>(const_cast<char*>(&message[sent_bytes_])), bytes};  // It is only read.
  if (is_bulk) {
    // Memory that can be shared takes a descriptor.
    const auto sharing = link_->info().transport == Transport::shm ? Sharing::read : Sharing::none;
    if (!bulk_buffer_) bulk_buffer_ = Arena::allocate(bulk_window.slot_bytes, sharing);
    std::copy_n(payload.data, bytes, bulk_buffer_->span().data);
    payload = bulk_buffer_->span().subspan(0, bytes);
  }
  sent_bytes_ += bytes;
  link_->lend(Header::of(is_bulk ? bulk_lane : control_lane, Fragment{message.size()}), payload, *this);
}

void Caller::reply(Reply reply) const {
  reply.id = id;
  if (is_relayed) reply.worker = rank;
  if (const auto link = peer.lock()) link->send(std::move(reply));
}

void Peer::on_done(bool sent) {
  if (!sent) {
    outbox_.clear();
    sent_bytes_ = 0;
  } else if (sent_bytes_ == outbox_.front()->size()) {
    outbox_.pop_front();
    sent_bytes_ = 0;
  }
  if (outbox_.empty()) return flushed_.notify();
  send_fragment();
}

void Peer::expect_end() {
  end_expected_ = true;
  flushed_.notify();
}

awaitable<void> Peer::flush(bool until_end_is_expected) {
  while (!outbox_.empty() || (until_end_is_expected && !end_expected_ && !ended_)) co_await flushed_.wait();
}

awaitable<void> Peer::close() {
  co_await link_->close();
  ended_ = true;
}

void Peer::on_message(const Header& header, Lease lease) {
  // A stranger's time runs out whatever it sends.
  if (identity_) silent_for_ = {};
  if (header.lane > bulk_lane) return handler_.on_chunk(*this, header, std::move(lease));

  const auto size = header.as<Fragment>().message_bytes;
  incoming_.append(reinterpret_cast<const char*>(lease.bytes().data()), lease.bytes().size());
  lease.drop();
  if (size > (identity_ ? max_message_bytes : max_stranger_bytes) || incoming_.size() > size) {
    throw running_error("it sent a control message that is too long");
  }
  if (size >= least_bulk_bytes && !std::exchange(takes_bulk_, true)) link_->open_inbox(bulk_lane, bulk_window);
  if (incoming_.size() < size) return incoming_.reserve(size);
  Control message = decode_control(std::exchange(incoming_, {}));
  if (!std::holds_alternative<Heartbeat>(message)) handler_.on_control(*this, std::move(message));
}

void Peer::on_failure(const Error& error) {
  ended_ = true;
  flushed_.notify();
  if (end_expected_) return;
  handler_.on_lost(*this, running_error("lost {}: {}", name(), error.what()));
}

void Peer::tick(Duration elapsed, Duration listened, Duration patience) {
  silent_for_ += listened;
  since_heartbeat_ += elapsed;
  if (silent_for_ >= patience) {
    link_->fail(running_error("it has been silent for {:g} s", std::chrono::duration<double>(patience).count()));
  } else if (since_heartbeat_ >= patience / heartbeats_per_patience && outbox_.empty()) {
    since_heartbeat_ = {};
    send(Heartbeat{});
  }
}

}  // namespace paceline

#pragma once

#include <deque>
#include <optional>

#include "runtime/wire/control.hpp"
#include "transport/link.hpp"
#include "transport/loop/signal.hpp"
#include "transport/loop/time_source.hpp"

namespace paceline {

struct Identity {
  RoleKind kind = RoleKind::worker;
  std::uint32_t rank = 0;
  std::uint32_t threads = 1;  ///< So many ranks in a row are one process, which is what the user hears of.

  /// "worker 2", "shard 0" or "the coordinator".
  [[nodiscard]] std::string name() const;
  friend auto operator<=>(const Identity&, const Identity&) = default;
};

/// Another role, as seen through a link: its name, its control messages, and whether it is alive.
class Peer final : private Receiver, private Done {
 public:
  class Handler {
   public:
    /// An Error thrown from these two fails the link.
    virtual void on_control(Peer& peer, Control message) = 0;
    virtual void on_chunk(Peer& peer, const Header& header, Lease lease) = 0;
    /// See Receiver.
    virtual std::span<std::byte> place_for(Peer& /*peer*/, const Header& /*header*/, std::size_t /*bytes*/) {
      return {};
    }
    /// The link has ended, and that was not expected. The error names the peer.
    virtual void on_lost(Peer& peer, const Error& error) = 0;

   protected:
    ~Handler() = default;
  };

  Peer(boost::asio::io_context& loop, std::shared_ptr<Link> link, Handler& handler);

  /// Empty for a stranger: a peer that has not said who it is, or was not let in.
  [[nodiscard]] const std::optional<Identity>& identity() const { return identity_; }
  /// `place` tells the user where it is.
  void identify(Identity identity, std::string place);
  /// Its rank; it must not be a stranger.
  [[nodiscard]] std::uint32_t rank() const { return identity_.value_or(Identity{}).rank; }
  [[nodiscard]] RoleKind kind() const { return identity_.value_or(Identity{}).kind; }
  [[nodiscard]] std::string name() const;
  /// Makes it a stranger again: nothing that it sends counts any more, and this object goes once the link has ended.
  void dismiss();

  [[nodiscard]] bool is_dismissed() const { return end_expected_ && !identity_; }
  /// Dismisses it, and ends the link at once.
  void cut(const Error& error) {
    dismiss();
    link_->fail(error);
  }

  [[nodiscard]] Link& link() const { return *link_; }
  [[nodiscard]] bool ended() const { return ended_; }

  void send(const Control& message) { send(std::make_shared<const std::string>(encode(message))); }
  /// An encoded message, which many peers can share.
  void send(std::shared_ptr<const std::string> message);
  /// It expires with this object.
  [[nodiscard]] std::weak_ptr<Peer> weak() const { return self_; }
  /// Whether the link has taken all that was sent.
  [[nodiscard]] bool is_flushed() const { return outbox_.empty(); }
  /// Whether it has missed two heartbeats, long before `patience` runs out.
  [[nodiscard]] bool is_silent(Duration patience) const { return silent_for_ > patience / 4; }
  [[nodiscard]] Duration silent_for() const { return silent_for_; }
  /// Sends a heartbeat when one is due by the time that has really `elapsed`. Fails the link once the peer has been
  /// silent for `patience`, of the time that this process has `listened`.
  void tick(Duration elapsed, Duration listened, Duration patience);

  /// From now on, the link's end is no loss.
  void expect_end();
  /// Waits until the link has taken all that was sent, and if asked, for expect_end(); or until it has ended.
  awaitable<void> flush(bool until_end_is_expected);
  /// Link::close, which see.
  awaitable<void> close();

  /// Between a shard and another role, each partition has a link of its own.
  std::uint32_t partition = 0;

 private:
  void on_message(const Header& header, Lease lease) override;
  std::span<std::byte> place_for(const Header& header, std::size_t bytes) override {
    return handler_.place_for(*this, header, bytes);
  }
  void on_failure(const Error& error) override;
  void on_done(bool sent) override;
  void send_fragment();

  std::shared_ptr<Link> link_;
  Handler& handler_;
  std::optional<Identity> identity_;
  std::string place_;
  std::shared_ptr<Peer> self_{this, [](Peer* /*not_owned*/) {}};

  // Each message answers an event of the job or lies within a sender's window, so this is short.
  std::deque<std::shared_ptr<const std::string>> outbox_;
  std::shared_ptr<Arena> bulk_buffer_;
  bool takes_bulk_ = false;
  std::size_t sent_bytes_ = 0;  // Of the first.
  std::string incoming_;
  Signal flushed_;

  Duration silent_for_{};
  Duration since_heartbeat_{};
  bool end_expected_ = false;
  bool ended_ = false;
};

/// Where the reply to a Call goes, now or later.
struct Caller {
  Caller(const Peer& from, const Call& call)
      : peer(from.weak()),
        id(call.id),
        is_relayed(!call.workers.empty()),
        rank(is_relayed ? call.workers[0] : Rank{from.rank()}) {}
  void reply(Reply reply = {}) const;

  std::weak_ptr<Peer> peer;
  std::uint64_t id;
  bool is_relayed;
  Rank rank;
};

}  // namespace paceline

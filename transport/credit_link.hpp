#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <vector>

#include "transport/lane.hpp"
#include "transport/link.hpp"
#include "transport/loop/poller.hpp"
#include "transport/loop/signal.hpp"

namespace paceline {

/// How long close() waits for a peer that does nothing at all.
constexpr std::chrono::seconds close_patience{5};

/// The protocol that all transports share: lanes, credits, bounds checks, failure and the goodbye.
/// A subclass is a carrier: it moves frames and their payloads, in order. Its methods may throw Error to fail the link.
class CreditLink : public Link, public Pollable {
 public:
  [[nodiscard]] const LinkInfo& info() const final { return info_; }
  void start(Receiver& receiver) final;
  void open_inbox(Lane lane, Window window) final;
  [[nodiscard]] RemoteSpan expose(LocalSpan span) final;
  void prepare(Arena& source) final;
  [[nodiscard]] Reach reach(Arena& on_device) override;
  void lend(const Header& header, LocalSpan payload, Done& done) final;
  void put(const Header& header, LocalSpan payload, RemoteSpan target, Done& done) final;
  void cork() final;
  void fail(const Error& error) final;
  awaitable<void> close() final;

 protected:
  /// How a lend that is not small reaches the receiver.
  enum class Landing : std::uint8_t { read_into_inbox, written_into_inbox, in_place };

  CreditLink(boost::asio::io_context& loop, LinkInfo info, Landing landing);

  /// Sends from take_frame() while there is room. Returns whether anything moved.
  virtual bool transmit() = 0;
  /// Calls deliver() for a batch of what has arrived. Returns whether anything moved.
  virtual bool receive() = 0;
  /// Arranges a wake() for when either can move again. Returns false if one can already.
  virtual bool await_events() = 0;
  /// Makes `span` reachable for the peer, and returns its key and base.
  virtual RemoteSpan publish(LocalSpan span) = 0;
  /// Both goodbyes are through: makes the peer see the end of the stream.
  virtual void hang_up() = 0;
  /// After this, the carrier touches no payload and is not called again.
  virtual void release() noexcept = 0;

  [[nodiscard]] bool has_frame() const { return !ready_.empty(); }
  /// The next frame, now in flight. The carrier calls frame_sent() for each, in order, once it is done with its memory.
  [[nodiscard]] Done& take_frame();
  [[nodiscard]] Done* oldest_in_flight() const { return in_flight_.front(); }
  void frame_sent();

  /// Checks a frame from the peer, and says where its payload belongs. Empty for a lend that is read in place.
  [[nodiscard]] std::span<std::byte> landing_place(const Frame& frame);
  /// The frame has passed landing_place(), and its payload is there.
  void deliver(const Frame& frame, std::span<const std::byte> payload);
  /// The peer's stream has ended, and all that came before has been delivered.
  void on_hang_up();
  [[nodiscard]] bool failed() const { return failure_.has_value(); }
  [[nodiscard]] bool heard_goodbye() const { return heard_goodbye_; }
  [[nodiscard]] bool hung_up() const { return hung_up_; }

 private:
  struct LaneState {
    Outbox outbox;
    Inbox inbox;
    UnwatchedDone grant;
  };

  bool poll() final;
  bool prepare_to_sleep() final;
  void give_back(Lane lane, std::uint8_t slot) noexcept final;

  LaneState& lane_state(Lane lane);
  void submit(Done& done);
  void send_own(Done& done, const Frame& frame);
  void admit(Outbox& outbox);
  [[nodiscard]] bool may_wait(const Frame& frame) const;
  bool exchange();
  void say_goodbye();
  bool complete(TransferQueue& queue, bool sent);
  void end();

  LinkInfo info_;
  Landing landing_;
  Receiver* receiver_ = nullptr;
  std::vector<std::unique_ptr<LaneState>> lanes_;
  std::vector<Lane> owing_;  // Has room for every lane, since a lease's destructor adds to it.
  std::vector<std::pair<LocalSpan, std::shared_ptr<Arena>>> exposures_;

  // A transfer goes from its outbox through these, in this order.
  TransferQueue ready_;
  TransferQueue in_flight_;
  TransferQueue finished_;
  TransferQueue abandoned_;
  std::size_t unfinished_ = 0;
  UnwatchedDone credit_;
  UnwatchedDone goodbye_;

  std::optional<Error> failure_;
  bool is_corked_ = false;
  bool is_receiving_ = false;
  bool is_credit_due_ = false;  // On some lane of owing_.
  bool closing_ = false;
  bool said_goodbye_ = false;
  bool heard_goodbye_ = false;
  bool hung_up_ = false;
  bool peer_hung_up_ = false;
  bool ended_ = false;
  bool moved_ = false;
  Signal ended_signal_;
};

}  // namespace paceline

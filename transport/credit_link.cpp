#include "transport/credit_link.hpp"

#include <algorithm>

namespace paceline {

CreditLink::CreditLink(boost::asio::io_context& loop, LinkInfo info, Landing landing)
    : Pollable(loop), info_(std::move(info)), landing_(landing), ended_signal_(loop) {}

void CreditLink::start(Receiver& receiver) {
  receiver_ = &receiver;
  wake();
}

void CreditLink::open_inbox(Lane lane, Window window) {
  if (failed() || ended_) return;
  const bool written = landing_ == Landing::written_into_inbox && window.slot_bytes > small_payload_bytes;
  const auto stored_bytes =
      landing_ == Landing::in_place ? std::min<std::size_t>(window.slot_bytes, small_payload_bytes) : window.slot_bytes;
  auto& state = lane_state(lane);
  state.inbox.open(window, stored_bytes, written ? Sharing::write : Sharing::none);
  const Grant grant{.inbox = written ? publish(state.inbox.memory()) : RemoteSpan{},
                    .slot_bytes = window.slot_bytes,
                    .slots = window.slots};
  send_own(state.grant, {.type = FrameType::grant, .lane = lane, .header = Header::of(lane, grant).bytes});
}

RemoteSpan CreditLink::expose(LocalSpan span) {
  check(span.arena != nullptr && span.arena->sharing() == Sharing::write, "exposed memory lies in a writable arena");
  RemoteSpan remote = failed() || ended_ ? RemoteSpan{} : publish(span);
  remote.region = static_cast<std::uint32_t>(exposures_.size());
  remote.bytes = span.bytes;
  exposures_.emplace_back(span.arena->on_host(span), span.arena->shared_from_this());
  return remote;
}

void CreditLink::prepare(Arena& source) {
  if (landing_ == Landing::written_into_inbox && !failed() && !ended_) (void)publish(source.span());
}

Reach CreditLink::reach(Arena& /*on_device*/) {
  return {DevicePath::staging, fmt::format("{} carries only the host's memory", to_string(info_.transport))};
}

void CreditLink::lend(const Header& header, LocalSpan payload, Done& done) {
  check(!done.notes.busy, "a Done stands for one transfer at a time");
  check(payload.bytes <= small_payload_bytes || info_.transport == Transport::tcp ||
            (payload.arena != nullptr && (payload.arena->sharing() != Sharing::none || landing_ != Landing::in_place)),
        "lent memory lies in an arena that the link can read");
  done.notes = {.frame = {.type = FrameType::lend, .lane = header.lane, .bytes = payload.bytes, .header = header.bytes},
                .payload = payload};
  submit(done);
}

void CreditLink::put(const Header& header, LocalSpan payload, RemoteSpan target, Done& done) {
  check(!done.notes.busy, "a Done stands for one transfer at a time");
  check(payload.bytes <= small_payload_bytes || payload.arena != nullptr, "a put's source lies in an arena");
  check(payload.bytes <= target.bytes, "a put fits its target");
  done.notes = {.frame = {.type = FrameType::put,
                          .lane = header.lane,
                          .region = target.region,
                          .offset = target.offset,
                          .bytes = payload.bytes,
                          .header = header.bytes},
                .payload = payload,
                .target = target};
  submit(done);
}

void CreditLink::cork() { is_corked_ = true; }

void CreditLink::fail(const Error& error) {
  if (failed() || ended_) return;
  failure_ = error;
  wake();
}

awaitable<void> CreditLink::close() {
  const auto alive = shared_from_this();
  closing_ = true;
  if (receiver_ == nullptr) fail(running_error("the link was never started"));
  wake();
  while (!ended_) {
    moved_ = false;
    co_await ended_signal_.wait_uncancellable(close_patience);
    if (!moved_) fail(running_error("it did not answer our goodbye within {} s", close_patience.count()));
  }
}

CreditLink::LaneState& CreditLink::lane_state(Lane lane) {
  if (lane >= max_lanes) throw running_error("lane {} is beyond the limit of {}", lane, max_lanes);
  if (lane >= lanes_.size()) {
    lanes_.resize(lane + 1U);
    owing_.reserve(lanes_.size());
  }
  if (!lanes_[lane]) lanes_[lane] = std::make_unique<LaneState>();
  return *lanes_[lane];
}

// Small answers to a batch of arrivals leave together. A large one goes at once, while it is still in cache and so that
// the link is not idle meanwhile. On shared memory a batch saves nothing.
bool CreditLink::may_wait(const Frame& frame) const {
  return landing_ != Landing::in_place && (is_corked_ || (is_receiving_ && is_small(frame)));
}

void CreditLink::submit(Done& done) {
  check(done.notes.frame.lane < max_lanes, "a lane is within the limit");
  done.notes.busy = true;
  ++unfinished_;
  wake();
  if (failed() || ended_ || said_goodbye_) return abandoned_.push(done);
  auto& outbox = lane_state(done.notes.frame.lane).outbox;
  outbox.push(done);
  try {
    admit(outbox);
    if (receiver_ != nullptr && !may_wait(done.notes.frame)) transmit();
  } catch (const Error& error) {
    fail(error);
  }
}

void CreditLink::send_own(Done& done, const Frame& frame) {
  if (hung_up_) return;
  done.notes = {.frame = frame, .busy = true};
  ++unfinished_;
  ready_.push(done);
  wake();
}

void CreditLink::admit(Outbox& outbox) {
  while (Done* done = outbox.admit()) ready_.push(*done);
}

Done& CreditLink::take_frame() {
  Done& done = ready_.pop();
  if (!owing_.empty()) {
    done.notes.frame.freed_lane = owing_.back();
    done.notes.frame.freed_slots = lanes_[owing_.back()]->inbox.take_owed();
    owing_.pop_back();
    is_credit_due_ &= !owing_.empty();
  }
  in_flight_.push(done);
  return done;
}

void CreditLink::frame_sent() {
  Done& done = in_flight_.pop();
  const Frame& frame = done.notes.frame;
  if (landing_ == Landing::in_place && frame.type == FrameType::lend && !is_small(frame)) {
    lanes_[frame.lane]->outbox.keep_on_loan(done);
  } else {
    finished_.push(done);
  }
}

void CreditLink::give_back(Lane lane, std::uint8_t slot) noexcept {
  if (ended_) return;
  Inbox& inbox = lanes_[lane]->inbox;
  if (inbox.give_back(slot)) owing_.push_back(lane);
  is_credit_due_ |= inbox.is_credit_due();
  wake();
}

std::span<std::byte> CreditLink::landing_place(const Frame& frame) {
  const bool has_payload = frame.type == FrameType::lend || frame.type == FrameType::put;
  if (frame.type > FrameType::goodbye || (has_payload ? heard_goodbye_ : frame.bytes != 0)) {
    throw running_error("it sent a malformed frame");
  }
  if (frame.type == FrameType::lend) {
    const auto& inbox = lane_state(frame.lane).inbox;
    inbox.check_lend(frame);
    if (landing_ == Landing::read_into_inbox) {
      const auto place = receiver_->place_for({.lane = frame.lane, .bytes = frame.header}, frame.bytes);
      if (!place.empty()) return place;
    }
    return landing_ == Landing::in_place && !is_small(frame) ? std::span<std::byte>() : inbox.slot(frame);
  }
  if (frame.bytes == 0) return {};
  if (frame.region >= exposures_.size() || !fits(frame.offset, frame.bytes, exposures_[frame.region].first.bytes)) {
    throw running_error("it put {} bytes outside the memory that it was given", frame.bytes);
  }
  return {exposures_[frame.region].first.data + frame.offset, frame.bytes};
}

void CreditLink::deliver(const Frame& frame, std::span<const std::byte> payload) {
  if (frame.freed_slots != 0) {
    auto& outbox = lane_state(frame.freed_lane).outbox;
    outbox.on_credit(frame.freed_slots, finished_);
    admit(outbox);
  }
  const Header header{.lane = frame.lane, .bytes = frame.header};
  switch (frame.type) {
    case FrameType::credit:
      break;
    case FrameType::grant:
      lane_state(frame.lane).outbox.on_grant(header.as<Grant>());
      admit(lanes_[frame.lane]->outbox);
      break;
    case FrameType::lend:
      lanes_[frame.lane]->inbox.lease(frame.slot, landing_ == Landing::in_place && !is_small(frame));
      is_credit_due_ |= lanes_[frame.lane]->inbox.is_credit_due();
      receiver_->on_message(header, Lease(payload, {shared_from_this(), this}, frame.lane, frame.slot));
      break;
    case FrameType::put:
      receiver_->on_message(header, Lease(payload));
      break;
    case FrameType::goodbye:
      heard_goodbye_ = true;
      break;
  }
}

void CreditLink::on_hang_up() {
  if (!heard_goodbye_ || !said_goodbye_) throw running_error("the connection was cut");
  peer_hung_up_ = true;
}

bool CreditLink::poll() {
  bool moved = false;
  if (receiver_ != nullptr && !failed() && !ended_) {
    try {
      moved = exchange();
    } catch (const Error& error) {
      fail(error);
    }
  }
  moved_ |= moved;
  if (!ended_ && (failed() || (hung_up_ && peer_hung_up_))) end();
  return complete(abandoned_, false) || moved;
}

bool CreditLink::exchange() {
  is_receiving_ = true;  // If it throws, nothing more is sent.
  bool moved = receive();
  is_receiving_ = is_corked_ = false;
  moved |= complete(finished_, true);
  if (failed()) return true;
  // Credits ride on other frames, and get their own only when nothing else is leaving.
  if (is_credit_due_ && ready_.empty() && !credit_.notes.busy && !heard_goodbye_) send_own(credit_, {});
  say_goodbye();
  moved |= transmit();
  return complete(finished_, true) || moved;
}

// Each side says goodbye once its own transfers are done, and hangs up once it has heard the other's. Only when both
// have hung up is anything destroyed, so no last message is lost to a reset or a flush.
void CreditLink::say_goodbye() {
  if (unfinished_ != 0 || hung_up_) return;
  if (!said_goodbye_ && (closing_ || heard_goodbye_)) {
    said_goodbye_ = true;
    send_own(goodbye_, {.type = FrameType::goodbye});
  } else if (heard_goodbye_) {
    hung_up_ = true;
    hang_up();
  }
}

bool CreditLink::complete(TransferQueue& queue, bool sent) {
  if (queue.empty()) return false;
  // What these calls send is completed on a later turn, so a sender that never stops cannot hold the loop.
  TransferQueue batch = std::exchange(queue, {});
  while (!batch.empty()) {
    Done& done = batch.pop();
    done.notes.busy = false;
    --unfinished_;
    done.on_done(sent);
  }
  return true;
}

void CreditLink::end() {
  release();
  ended_ = true;
  TransferQueue unsent;
  unsent.take_all(in_flight_);
  unsent.take_all(ready_);
  for (const auto& lane : lanes_) {
    if (lane) lane->outbox.abandon(unsent);
  }
  complete(finished_, true);
  complete(unsent, false);
  complete(abandoned_, false);
  if (receiver_ != nullptr && (failed() || !closing_)) {
    receiver_->on_failure(failure_.value_or(running_error("{}", closed_by_peer)));
  }
  ended_signal_.notify();
}

bool CreditLink::prepare_to_sleep() {
  if (ended_ || receiver_ == nullptr) return true;
  try {
    return await_events();
  } catch (const Error& error) {
    fail(error);
    return false;
  }
}

}  // namespace paceline

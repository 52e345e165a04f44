#pragma once

#include <memory>
#include <span>
#include <string>
#include <utility>

#include <boost/asio/awaitable.hpp>
#include <paceline/error.hpp>
#include <paceline/transport.hpp>

#include "transport/transfer.hpp"

namespace paceline {

using boost::asio::awaitable;

class Link;

/// The error of a link that its peer has closed in good order.
inline constexpr std::string_view closed_by_peer = "it closed the connection";

/// Read-only access to a payload that arrived. Dropping it returns the credit. It may outlive its link's close.
class Lease {
 public:
  Lease() = default;
  /// For the bytes of a put, which take no credit.
  explicit Lease(std::span<const std::byte> bytes) : bytes_(bytes) {}
  Lease(std::span<const std::byte> bytes, std::shared_ptr<Link> link, Lane lane, std::uint8_t slot)
      : bytes_(bytes), link_(std::move(link)), lane_(lane), slot_(slot) {}
  Lease(Lease&&) noexcept = default;
  Lease& operator=(Lease&& other) noexcept;
  ~Lease() { drop(); }

  [[nodiscard]] std::span<const std::byte> bytes() const { return bytes_; }
  void drop() noexcept;

 private:
  std::span<const std::byte> bytes_;
  std::shared_ptr<Link> link_;
  Lane lane_ = 0;
  std::uint8_t slot_ = 0;
};

class Receiver {
 public:
  /// An Error thrown from here fails the link.
  virtual void on_message(const Header& header, Lease lease) = 0;
  /// May give the memory that a lend of this size is wanted in, which then is its Lease's. Only TCP asks.
  virtual std::span<std::byte> place_for(const Header& /*header*/, std::size_t /*bytes*/) { return {}; }
  /// The link has ended other than by our own close(). Called once, after every Done.
  virtual void on_failure(const Error& error) = 0;

 protected:
  ~Receiver() = default;
};

struct LinkInfo {
  Transport transport = Transport::tcp;
  std::string reason;  ///< Why this transport.
  std::string local_host;
  std::string remote_host;
  std::uint16_t local_port = 0;
  std::uint16_t remote_port = 0;
  bool is_remote = false;  ///< Its bytes may leave this host.
  bool is_encrypted = false;
  std::string rdma_port;       ///< Of our end, as RdmaSettings::cards names it.
  bool is_behind_nat = false;  ///< The peer sees another address than that of our end.
  bool is_forwarded = false;   ///< We see another than that of its end.
};

/// How the bytes of a GPU's memory get to a link, best first.
enum class DevicePath : std::uint8_t { dma_buf, peermem, staging };
[[nodiscard]] std::string_view to_string(DevicePath path);

struct Reach {
  DevicePath path = DevicePath::staging;
  std::string why;  ///< No better one.
};

/// A reliable connection to one peer, ordered within each lane. Use it on one executor only.
/// Receiver and Done are called from the loop, never from inside these methods.
class Link {
 public:
  virtual ~Link() = default;

  [[nodiscard]] virtual const LinkInfo& info() const = 0;

  /// Nothing moves before this. The receiver must live until close() returns.
  virtual void start(Receiver& receiver) = 0;
  /// Lets the peer have `window.slots` lends on `lane` at a time. Until then they wait at the peer.
  virtual void open_inbox(Lane lane, Window window) = 0;
  /// The peer may put there until close. Throws if the memory cannot be registered.
  [[nodiscard]] virtual RemoteSpan expose(LocalSpan span) = 0;
  /// Readies an arena to be sent from. The first send would too, but only this throws to the side that is at fault.
  virtual void prepare(Arena& source) = 0;
  /// Tries to register an arena that lies on a GPU. With `staging`, the caller must copy through the host itself.
  [[nodiscard]] virtual Reach reach(Arena& on_device) = 0;

  /// The receiver gets a Lease on the bytes. Waits for a credit of the header's lane.
  virtual void lend(const Header& header, LocalSpan payload, Done& done) = 0;
  /// The bytes land, then the header arrives.
  virtual void put(const Header& header, LocalSpan payload, RemoteSpan target, Done& done) = 0;

  /// What is sent from now until the loop next polls the link may wait for that, to share a system call or a doorbell.
  virtual void cork() = 0;

  /// Ends the link without waiting for the peer. The first error is the one reported.
  virtual void fail(const Error& error) = 0;
  /// Delivers what either side has sent, then ends the link; fails it if the peer stops answering. When this
  /// returns, every Done has been called and no device touches our memory; but after a failure, a peer on shared memory
  /// may still write to what was exposed. It does not throw.
  virtual awaitable<void> close() = 0;

 private:
  friend class Lease;
  virtual void give_back(Lane lane, std::uint8_t slot) noexcept = 0;
};

inline void Lease::drop() noexcept {
  bytes_ = {};
  if (const auto link = std::exchange(link_, nullptr)) link->give_back(lane_, slot_);
}

inline Lease& Lease::operator=(Lease&& other) noexcept {
  drop();
  bytes_ = other.bytes_;
  link_ = std::move(other.link_);
  lane_ = other.lane_;
  slot_ = other.slot_;
  return *this;
}

}  // namespace paceline

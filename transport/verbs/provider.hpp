#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

/// The seam between the verbs link, which holds all the logic, and the module that calls libibverbs and librdmacm.
/// Tests put a strict fake behind it. Nothing here blocks on a peer; failures throw Error.
namespace paceline::verbs {

constexpr std::uint32_t send_depth = 64;
constexpr std::uint32_t receive_depth = 64;
constexpr std::uint32_t completion_depth = send_depth + receive_depth;  // A flush completes them all.

/// Registered memory. It keeps its domain alive.
struct Region {
  virtual ~Region() = default;

  std::uint32_t local_key = 0;
  std::uint32_t remote_key = 0;
  bool is_dma_buf = false;
};

/// A device's protection domain, shared by a role's links so that an arena is registered once.
class Domain {
 public:
  virtual ~Domain() = default;

  enum class Access : std::uint8_t { source, local_write, remote_write };
  [[nodiscard]] virtual std::shared_ptr<Region> register_memory(std::span<std::byte> memory, Access access) = 0;
  /// `descriptor` starts at `memory`, by whose addresses requests then name it.
  [[nodiscard]] virtual std::shared_ptr<Region> register_dma_buf(int descriptor, std::span<std::byte> memory,
                                                                 Access access) = 0;
};

struct Request {
  enum class Kind : std::uint8_t { send, write, receive };

  Kind kind = Kind::send;
  bool signalled = false;
  bool inlined = false;
  std::uint64_t id = 0;
  std::span<std::byte> memory;
  std::uint32_t local_key = 0;
  std::uint32_t remote_key = 0;
  std::uint64_t remote_address = 0;
};

struct Completion {
  std::uint64_t id = 0;
  std::uint32_t bytes = 0;        ///< Of a receive that succeeded.
  const char* failure = nullptr;  ///< Null on success.
};

/// A connected reliable queue pair with its completion queue. Once it is destroyed, the device touches no memory for
/// it.
class QueuePair {
 public:
  virtual ~QueuePair() = default;

  [[nodiscard]] virtual Domain& domain() = 0;
  /// "mlx5_0:1"
  [[nodiscard]] virtual std::string port_name() const = 0;
  /// The smaller of the two ports' limits.
  [[nodiscard]] virtual std::size_t max_message_bytes() const = 0;
  [[nodiscard]] virtual std::size_t max_inline_bytes() const = 0;

  /// Rings the doorbell once. If it throws, the first part of the chain may have been accepted.
  virtual void post_sends(std::span<const Request> chain) = 0;
  virtual void post_receive(const Request& request) = 0;
  [[nodiscard]] virtual std::size_t poll(std::span<Completion> completions) = 0;

  /// Asks for one event, for a completion that is added after this call.
  virtual void arm() = 0;
  [[nodiscard]] virtual int event_descriptor() const = 0;
  /// Takes and acknowledges all events, and returns whether there were any.
  virtual bool take_events() = 0;

  /// Can be read when the card has an asynchronous event. A card's queue pairs share it.
  [[nodiscard]] virtual int fault_descriptor() const = 0;
  /// Takes the card's events, and calls `on_fault` of each queue pair that one of them ends, which may be another.
  virtual void take_faults() = 0;
  std::function<void(const std::string& what_happened)> on_fault;
};

/// A GID, or an IP address in that form.
using Gid = std::array<std::uint8_t, 16>;

enum class Fabric : std::uint8_t {
  infiniband,
  roce,
  iwarp,
  datagrams_only,  ///< EFA and usNIC, which have no reliable connections.
};

struct Port {
  std::string card;
  std::uint32_t number = 1;
  Fabric fabric = Fabric::roce;
  std::string state = "active";
  std::uint32_t lid = 0;
  bool needs_global_header = false;
  std::uint32_t mtu_bytes = 0;
  std::uint32_t max_message_bytes = 0;

  [[nodiscard]] std::string name() const { return card + ":" + std::to_string(number); }
};

/// How one side of a connection sends to the other.
struct Path {
  Port port;  ///< With the smaller of the two ports' limits.
  std::uint8_t gid_index = 0;
  Gid peer_gid{};
  std::uint16_t peer_lid = 0;
  /// The IP addresses by which rdma_cm connects. Empty if it does not.
  std::string address;
  std::string peer_address;

  std::optional<std::uint8_t> traffic_class;  ///< Unset, rdma_cm takes the host's default.
  std::uint8_t service_level = 0;
  std::uint16_t pkey_index = 0;
  std::uint8_t ack_timeout = 0;
  std::uint8_t retry_count = 0;
};

/// What the two sides tell each other over TCP.
struct Greeting {
  std::uint32_t number = 0;  ///< Of the queue pair, or of rdma_cm's port.
  std::uint64_t nonce = 0;   ///< Gives the first packet's sequence number, or is shown to rdma_cm's listener.
};

/// One side of a connection that is being set up.
class Connector {
 public:
  virtual ~Connector() = default;

  [[nodiscard]] virtual Greeting greeting() const = 0;
  virtual void connect(const Greeting& peers) = 0;
  /// Handles the events that wait. Returns the queue pair once it is connected, and null before.
  [[nodiscard]] virtual std::unique_ptr<QueuePair> advance() = 0;
  [[nodiscard]] virtual int event_descriptor() const = 0;
};

/// What keeps a fork from moving pages away from under the card.
enum class ForkSafety : std::uint8_t { kernel, library, none };

/// It and all that it makes belong to one thread, but for regions.
class Provider {
 public:
  virtual ~Provider() = default;

  [[nodiscard]] virtual ForkSafety fork_safety() const = 0;
  [[nodiscard]] virtual std::vector<std::string> cards() = 0;
  [[nodiscard]] virtual std::vector<Port> ports(const std::string& card) = 0;
  /// Whether rdma_cm maps this IP address to the port.
  [[nodiscard]] virtual bool has_address(const Port& port, const std::string& address) = 0;
  /// `listens` is true on one side only.
  [[nodiscard]] virtual std::unique_ptr<Connector> open(const Path& path, std::uint64_t nonce, bool listens) = 0;
};

/// The module's one symbol. Its number changes with this header, so that a stale module is refused.
using ProviderFactory = Provider*(bool relaxed_ordering);
constexpr const char* provider_entry = "paceline_verbs_provider_3";

}  // namespace paceline::verbs

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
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
};

/// One side of a connection that rdma_cm is setting up.
class Connector {
 public:
  virtual ~Connector() = default;

  [[nodiscard]] virtual std::uint16_t port() const = 0;
  [[nodiscard]] virtual int event_descriptor() const = 0;
  /// Handles the events that wait. Returns the queue pair once it is connected, and null before.
  [[nodiscard]] virtual std::unique_ptr<QueuePair> advance() = 0;
};

/// An IP address that rdma_cm maps to a device.
struct Interface {
  std::string address;
  std::string device;
};

class Provider {
 public:
  virtual ~Provider() = default;

  /// Never empty: it throws with the cause and the remedy instead.
  [[nodiscard]] virtual std::vector<Interface> interfaces() = 0;
  /// Listens on a free port for one peer that shows `token`.
  [[nodiscard]] virtual std::unique_ptr<Connector> listen(const std::string& address, std::uint64_t token) = 0;
  [[nodiscard]] virtual std::unique_ptr<Connector> connect(const std::string& address, std::uint16_t port,
                                                           std::uint64_t token) = 0;
};

/// The module's one symbol. Its number changes with this header, so that a stale module is refused.
using ProviderFactory = Provider*();
constexpr const char* provider_entry = "paceline_verbs_provider_2";

}  // namespace paceline::verbs

#pragma once

#include <functional>
#include <memory>
#include <string>

#include <boost/asio/io_context.hpp>
#include <paceline/log.hpp>
#include <paceline/rdma.hpp>

#include "transport/address.hpp"
#include "transport/link.hpp"
#include "transport/secret.hpp"

namespace paceline {

/// The host answered that nothing listens there, which shows that a process that did has ended.
struct Refused : Error {
  using Error::Error;
};

/// A listener cannot have the port that it asked for.
struct PortBusy : Error {
  using Error::Error;
};

/// Destroying a listener stops it, and drops the connections that are still in their handshake.
class Listener {
 public:
  virtual ~Listener() = default;
  [[nodiscard]] virtual Address address() const = 0;
};

/// Where roles get their links, so that a test can give them simulated ones. Links come unstarted.
class Network {
 public:
  using OnLink = std::function<void(std::shared_ptr<Link>)>;

  virtual ~Network() = default;

  [[nodiscard]] virtual std::unique_ptr<Listener> listen(const Address& address, Transport transport,
                                                         OnLink on_link) = 0;
  /// Throws an Error of kind `input` if the two sides cannot agree, and of kind `running` if trying again may help.
  virtual awaitable<std::shared_ptr<Link>> connect(Address address, Transport transport) = 0;
};

struct NetworkSettings {
  Secret secret;
  Encryption encryption = Encryption::automatic;
  RdmaSettings rdma;
  std::uint32_t rank = 0;  ///< It decides which of several RDMA ports is taken first.
};

/// This host's real network, on which only peers that know the secret get a link. `log` hears of connections that were
/// turned away.
[[nodiscard]] std::unique_ptr<Network> host_network(boost::asio::io_context& loop, NetworkSettings settings,
                                                    LogSink log);

/// Says what this host offers for a named transport, or throws Error with the cause and the remedy if it has nothing.
[[nodiscard]] std::string require_transport(Transport transport, const RdmaSettings& rdma = {});

}  // namespace paceline

#include "transport/handshake.hpp"

#include <algorithm>
#include <sstream>

#include "transport/interfaces.hpp"

namespace paceline {
namespace {

constexpr std::array<char, 8> magic{'P', 'A', 'C', 'E', 'L', 'I', 'N', 'E'};
constexpr std::array fastest_first{Transport::shm, Transport::rdma, Transport::tcp};

// What every version starts with, so that any two can tell each other that they differ.
struct Preamble {
  std::array<char, 8> name = magic;
  std::uint32_t version = wire_version;
};

bool allows(Transport setting, Transport transport) { return setting == Transport::automatic || setting == transport; }

template <class Object>
std::span<std::byte> bytes_of(Object& object) {
  return std::as_writable_bytes(std::span(&object, 1));
}

awaitable<void> exchange_versions(SocketStream& stream) {
  Preamble preamble;
  co_await stream.write(bytes_of(preamble));
  co_await stream.read(bytes_of(preamble));
  if (preamble.name != magic) throw input_error("it is not a Paceline process");
  if (preamble.version != wire_version) {
    throw input_error("it speaks wire version {} and this process {}; run one release of Paceline everywhere",
                      preamble.version, wire_version);
  }
}

}  // namespace

Handshake::Handshake(boost::asio::io_context& loop, SocketStream& stream, NetworkSettings settings,
                     MakeUpgrade make_upgrade, LinkInfo info)
    : loop_(loop),
      stream_(stream),
      negotiation_(stream),
      settings_(std::move(settings)),
      make_upgrade_(std::move(make_upgrade)),
      setting_(info.transport),
      info_(std::move(info)) {}

// A connection stays on this host only if both sides are in one network, and see the same two ends, on one address.
// Neither sign is enough: a tunnel has both its ends on loopback, and copies of a virtual machine have one identity.
awaitable<void> Handshake::authenticate() {
  co_await exchange_versions(stream_);
  co_await stream_.secure(settings_.secret, connected_);
  const auto near = Address{info_.local_host, info_.local_port}.text();
  const auto far = Address{info_.remote_host, info_.remote_port}.text();
  const auto our_view = fmt::format("{} {} {}", near, far, network_identity());
  const auto their_view = co_await negotiation_.exchange(our_view);
  const std::string our_encryption(encryption_names()[static_cast<std::size_t>(settings_.encryption)]);
  const auto their_encryption = co_await negotiation_.exchange(our_encryption);
  std::string their_near;
  std::string their_far;
  std::string their_network;
  std::getline(std::istringstream(their_view) >> their_near >> their_far >> std::ws, their_network);
  info_.is_behind_nat = their_far != near;
  info_.is_forwarded = their_near != far;
  const bool is_one_address =
      info_.local_host == info_.remote_host || (is_loopback(info_.local_host) && is_loopback(info_.remote_host));
  info_.is_remote = info_.is_behind_nat || info_.is_forwarded || !is_one_address || their_network != network_identity();
  const auto wants = [this](Encryption setting) {
    return setting == Encryption::automatic ? info_.is_remote : setting != Encryption::off;
  };
  encrypts_tcp_ = wants(settings_.encryption) || wants(encryption_called(their_encryption));
}

std::unique_ptr<Upgrade> Handshake::make_upgrade(Transport transport) {
  if (transport == Transport::tcp) return nullptr;
  if (transport == Transport::rdma && settings_.encryption == Encryption::on) {
    throw input_error("encryption is on, which cannot cover RDMA");
  }
  return make_upgrade_(transport);
}

awaitable<std::shared_ptr<Link>> Handshake::connect() {
  connected_ = true;
  co_await authenticate();
  std::string refusals;
  std::optional<Error> refusal;
  for (const auto transport : fastest_first) {
    if (!allows(setting_, transport)) continue;
    info_.reason = refusals.empty() ? "both ends are on one host" : refusals;
    if (setting_ == transport) info_.reason = "it was asked for";
    refusal.reset();
    try {
      upgrade_ = make_upgrade(transport);
    } catch (const Error& error) {
      refusal = error;
    }
    if (!refusal) {
      co_await negotiation_.exchange(std::string(to_string(transport)));
      refusal = co_await try_transport(transport);
    }
    if (!refusal) co_return std::move(link_);
    // The remedy after the semicolon matters only to someone who asked for this transport.
    std::string_view cause = refusal->what();
    if (setting_ != transport) cause = cause.substr(0, cause.find(';'));
    refusals += fmt::format("{}no {}, as {}", refusals.empty() ? "" : "; ", to_string(transport), cause);
  }
  throw Error(refusals, refusal ? refusal->kind() : Error::Kind::input);
}

awaitable<std::shared_ptr<Link>> Handshake::accept() {
  co_await authenticate();
  for (std::size_t proposals = 0; proposals < fastest_first.size(); ++proposals) {
    const auto transport = transport_called(co_await negotiation_.exchange());
    if (transport == Transport::automatic) break;
    const auto refusal = co_await try_transport(transport);
    if (!refusal) co_return std::move(link_);
  }
  throw running_error("it proposed no transport that works");
}

awaitable<std::optional<Error>> Handshake::try_transport(Transport transport) {
  info_.transport = transport;
  auto refusal = co_await negotiation_.attempt(bring_up(transport));
  upgrade_.reset();
  if (refusal) link_.reset();
  if (!refusal && transport == Transport::tcp) {  // Only now is the stream free to be given up.
    info_.is_encrypted = encrypts_tcp_;
    if (encrypts_tcp_) info_.reason += " (encrypted)";
    link_ = stream_.make_link(loop_, info_);
  }
  co_return refusal;
}

awaitable<void> Handshake::bring_up(Transport transport) {
  if (!allows(setting_, transport)) throw input_error("its transport is set to {}", to_string(setting_));
  if (!connected_) upgrade_ = make_upgrade(transport);
  if (upgrade_) link_ = co_await upgrade_->run(negotiation_, connected_, stream_.descriptor(), info_);
}

}  // namespace paceline

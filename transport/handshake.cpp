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

// Each side's view of the connection, a proposal, its answer, and then each side's outcome of each step.
struct Handshake::Note {
  Note() = default;
  Note(Transport about, bool success, std::string_view message, std::uint64_t proof = 0)
      : token(proof), transport(about), agreed(success ? 1 : 0) {
    message.copy(characters.data(), characters.size());
  }

  [[nodiscard]] std::string text() const {
    std::string result(characters.begin(), std::ranges::find(characters, '\0'));
    std::ranges::replace_if(result, [](char letter) { return letter < ' '; }, '?');
    return result;
  }

  [[nodiscard]] Error refusal() const {
    return Error("the peer says: " + text(), refusal_lasts != 0 ? Error::Kind::input : Error::Kind::running);
  }

  std::uint64_t token = 0;
  Transport transport = Transport::tcp;
  std::uint8_t agreed = 0;
  std::uint8_t refusal_lasts = 0;
  Encryption encryption = Encryption::automatic;
  std::array<char, 244> characters{};  // The place to connect to, or the reason why not.
};

Handshake::Handshake(boost::asio::io_context& loop, SocketStream& stream, NetworkSettings settings,
                     MakeUpgrade make_upgrade, LinkInfo info)
    : loop_(loop),
      stream_(stream),
      settings_(std::move(settings)),
      make_upgrade_(std::move(make_upgrade)),
      setting_(info.transport),
      info_(std::move(info)) {}

// A connection stays on this host only if both sides are in one network, and see the same two ends, on one address.
// Neither sign is enough: a tunnel has both its ends on loopback, and copies of a virtual machine have one identity.
awaitable<void> Handshake::authenticate(bool connected) {
  co_await exchange_versions(stream_);
  co_await stream_.secure(settings_.secret, connected);
  const auto near = Address{info_.local_host, info_.local_port}.text();
  const auto far = Address{info_.remote_host, info_.remote_port}.text();
  co_await write(Note(setting_, true, fmt::format("{} {} {}", near, far, network_identity())));
  const Note theirs = co_await read();
  std::string their_near;
  std::string their_far;
  std::string their_network;
  std::getline(std::istringstream(theirs.text()) >> their_near >> their_far >> std::ws, their_network);
  info_.is_behind_nat = their_far != near;
  info_.is_forwarded = their_near != far;
  const bool is_one_address =
      info_.local_host == info_.remote_host || (is_loopback(info_.local_host) && is_loopback(info_.remote_host));
  info_.is_remote = info_.is_behind_nat || info_.is_forwarded || !is_one_address || their_network != network_identity();
  const auto wants = [this](Encryption setting) {
    return setting == Encryption::automatic ? info_.is_remote : setting != Encryption::off;
  };
  encrypts_tcp_ = wants(settings_.encryption) || wants(theirs.encryption);
}

awaitable<void> Handshake::write(Note note) {
  note.refusal_lasts = !refusal_.empty() && refusal_lasts_ ? 1 : 0;
  note.encryption = settings_.encryption;
  co_await stream_.write(bytes_of(note));
}

awaitable<Handshake::Note> Handshake::read() {
  Note note;
  co_await stream_.read(bytes_of(note));
  co_return note;
}

void Handshake::refuse(const Error& error) {
  refusal_ = error.what();
  refusal_lasts_ = error.kind() == Error::Kind::input;
}

bool Handshake::peer_gave_up() {
  Note outcome;
  const auto count = stream_.peek(bytes_of(outcome));
  return count.has_value() && outcome.agreed == 0;
}

std::shared_ptr<Link> Handshake::make_tcp_link() {
  info_.is_encrypted = encrypts_tcp_;
  if (encrypts_tcp_) info_.reason += " (encrypted)";
  return stream_.make_link(loop_, info_);
}

std::unique_ptr<Upgrade> Handshake::make_upgrade(Transport transport) {
  if (transport == Transport::rdma && settings_.encryption == Encryption::on) {
    throw input_error("encryption is on, which cannot cover RDMA");
  }
  return make_upgrade_(transport);
}

std::unique_ptr<Upgrade> Handshake::try_make_upgrade(Transport transport) {
  try {
    return make_upgrade(transport);
  } catch (const Error& error) {
    refuse(error);
    return nullptr;
  }
}

awaitable<std::shared_ptr<Link>> Handshake::connect() {
  co_await authenticate(true);
  std::string refusals;
  for (const auto transport : fastest_first) {
    if (!allows(setting_, transport)) continue;
    info_.transport = transport;
    info_.reason = refusals.empty() ? "both ends are on one host" : refusals;
    if (setting_ == transport) info_.reason = "it was asked for";
    refusal_.clear();
    if (auto link = co_await propose(transport)) co_return link;
    // The remedy after the semicolon matters only to someone who asked for this transport.
    const auto cause = setting_ == transport ? refusal_ : refusal_.substr(0, refusal_.find(';'));
    refusals += fmt::format("{}no {}, as {}", refusals.empty() ? "" : "; ", to_string(transport), cause);
  }
  throw Error(refusals, refusal_lasts_ ? Error::Kind::input : Error::Kind::running);
}

awaitable<std::shared_ptr<Link>> Handshake::propose(Transport transport) {
  const auto upgrade = transport == Transport::tcp ? nullptr : try_make_upgrade(transport);
  if (!refusal_.empty()) co_return nullptr;
  co_await write(Note(transport, true, ""));
  const Note reply = co_await read();
  if (reply.agreed == 0) {
    refuse(reply.refusal());
    co_return nullptr;
  }
  if (!upgrade) co_return make_tcp_link();

  const Offer offer{.place = reply.text(), .token = reply.token};
  try {
    co_await upgrade->connect(offer);
  } catch (const Error& error) {
    refuse(error);
  }
  co_return co_await conclude(*upgrade, transport);
}

// Afterwards both sides know whether to go on.
awaitable<Handshake::Note> Handshake::compare_notes(Note ours) {
  co_await write(ours);
  const Note theirs = co_await read();
  // A lasting fault at the peer explains more than the rejection that we saw of it.
  if (theirs.agreed == 0 && (refusal_.empty() || theirs.refusal_lasts != 0)) refuse(theirs.refusal());
  co_return theirs;
}

awaitable<std::shared_ptr<Link>> Handshake::conclude(Upgrade& upgrade, Transport transport) {
  std::string word;
  try {
    if (refusal_.empty()) word = upgrade.prepare_trial();
  } catch (const Error& error) {
    refuse(error);
  }
  const std::string& text = refusal_.empty() ? word : refusal_;
  const Note ready = co_await compare_notes(Note(transport, refusal_.empty(), text));
  if (!refusal_.empty()) co_return nullptr;

  std::shared_ptr<Link> link;
  try {
    co_await upgrade.run_trial(ready.text());
    if (transport == Transport::shm) info_.is_remote = false;
    link = upgrade.make_link(stream_.descriptor(), info_);
  } catch (const Error& error) {
    refuse(error);
  }
  co_await compare_notes(Note(transport, refusal_.empty(), refusal_));
  co_return refusal_.empty() ? link : nullptr;
}

awaitable<std::shared_ptr<Link>> Handshake::accept() {
  co_await authenticate(false);
  for (std::size_t proposals = 0; proposals < fastest_first.size(); ++proposals) {
    const Note proposal = co_await read();
    if (std::ranges::count(fastest_first, proposal.transport) == 0) break;
    info_.transport = proposal.transport;
    refusal_.clear();
    if (auto link = co_await answer(proposal.transport)) co_return link;
  }
  throw running_error("it proposed no transport that works");
}

awaitable<std::shared_ptr<Link>> Handshake::answer(Transport transport) {
  const auto token = std::bit_cast<std::array<std::uint64_t, 4>>(Secret::random_key())[0];
  std::unique_ptr<Upgrade> upgrade;
  std::string place;
  try {
    if (!allows(setting_, transport)) throw input_error("its transport is set to {}", to_string(setting_));
    if (transport != Transport::tcp) upgrade = make_upgrade(transport);
    if (upgrade) place = upgrade->listen(info_.local_host, token);
  } catch (const Error& error) {
    refuse(error);
  }
  const std::string& text = refusal_.empty() ? place : refusal_;
  co_await write(Note(transport, refusal_.empty(), text, token));
  if (!refusal_.empty()) co_return nullptr;
  if (!upgrade) co_return make_tcp_link();

  try {
    co_await upgrade->meet([this] { return peer_gave_up(); });
  } catch (const Error& error) {
    refuse(error);
  }
  co_return co_await conclude(*upgrade, transport);
}

}  // namespace paceline

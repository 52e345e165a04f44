#include "transport/negotiation.hpp"

#include <algorithm>
#include <array>
#include <limits>

#include "transport/socket_stream.hpp"

namespace paceline {
namespace {

struct PeerGaveUp : Error {
  using Error::Error;
};

}  // namespace

struct Negotiation::Note {
  [[nodiscard]] PeerGaveUp error() const {
    return PeerGaveUp("the peer says: " + text,
                      outcome == Outcome::failed_for_good ? Error::Kind::input : Error::Kind::running);
  }

  Outcome outcome = Outcome::fine;
  std::string text;
};

awaitable<Negotiation::Note> Negotiation::swap(Outcome outcome, std::string text) {
  if (text.size() > std::numeric_limits<std::uint16_t>::max()) throw input_error("a note of the handshake is too long");
  std::array<std::uint16_t, 2> header{static_cast<std::uint16_t>(outcome), static_cast<std::uint16_t>(text.size())};
  text.insert(0, reinterpret_cast<const char*>(header.data()), sizeof header);
  co_await stream_.write(std::as_bytes(std::span(text)));
  co_await stream_.read(std::as_writable_bytes(std::span(header)));
  text.resize(header[1]);
  if (!text.empty()) co_await stream_.read(std::as_writable_bytes(std::span(text)));
  std::ranges::replace_if(text, [](char letter) { return letter < ' '; }, '?');
  co_return Note{static_cast<Outcome>(header[0]), std::move(text)};
}

awaitable<std::string> Negotiation::exchange(std::string ours) {
  const Note theirs = co_await swap(Outcome::fine, std::move(ours));
  if (theirs.outcome != Outcome::fine) throw theirs.error();
  co_return theirs.text;
}

awaitable<std::optional<Error>> Negotiation::attempt(awaitable<void> steps) {
  std::optional<Error> failure;
  try {
    co_await std::move(steps);
  } catch (const PeerGaveUp& error) {
    co_return error;  // Our last note was its answer.
  } catch (const Error& error) {
    failure = error;
  }
  auto outcome = Outcome::fine;
  if (failure) outcome = failure->kind() == Error::Kind::input ? Outcome::failed_for_good : Outcome::failed;
  const std::string cause = failure ? failure->what() : "";
  const Note theirs = co_await swap(outcome, cause);
  // A lasting fault at the peer explains more than the rejection that we saw of it.
  if (theirs.outcome > outcome) failure = theirs.error();
  co_return failure;
}

}  // namespace paceline

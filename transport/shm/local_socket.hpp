#pragma once

#include <cstdint>
#include <string>

#include "transport/file.hpp"

/// The Unix socket beside a pair of rings. It passes memory, wakes a sleeping peer, and ends when the peer does.
/// Names are abstract: they leave no file, and only processes of one network namespace can reach them.
namespace paceline::local_socket {

[[nodiscard]] File listen(const std::string& name);
/// Throws if nobody on this host listens under `name`.
[[nodiscard]] File connect(const std::string& name);
/// Throws if nobody has connected.
[[nodiscard]] File accept(const File& listener);

/// Sends `word`, and the descriptor `file` unless that is negative. Returns false if it could not.
bool send(int socket, std::uint64_t word, int file = -1);

struct Received {
  enum class Status : std::uint8_t { word, empty, ended } status = Status::empty;
  std::uint64_t word = 0;
  File file;
};
[[nodiscard]] Received receive(int socket);

}  // namespace paceline::local_socket

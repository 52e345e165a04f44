#pragma once

#include <cstdint>
#include <string>

#include <paceline/transport.hpp>

namespace paceline::bench {

/// What a further process of a benchmark is to do. It travels as one line of these fields, in this order.
struct Order {
  /// "host" is the coordinator with every shard, or with worker 1 if there is none; "echo" is the far end of a bare
  /// link; "coordinator", "shard" and "worker" are one role. Those that listen print their address.
  std::string task;
  Transport transport = Transport::tcp;
  std::string address = "127.0.0.1";  ///< Of the coordinator, or to listen on.
  std::uint32_t rank = 0;
  std::uint32_t workers = 1;
  std::uint32_t shards = 1;  ///< With none, a round is an all-reduce; otherwise it is a step of plain SGD.
  std::uint64_t bytes = 0;
  std::uint32_t pieces = 1;  ///< The tensors of a table, or the window of a bare link.
  std::uint64_t rounds = 0;  ///< For a worker 0, which then prints the mean seconds of a round.

  [[nodiscard]] std::string line() const;
  /// Throws Error if the line is malformed, or asks for more than any case does.
  [[nodiscard]] static Order parse(const std::string& line);
};

}  // namespace paceline::bench

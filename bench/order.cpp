#include "bench/order.hpp"

#include <sstream>

#include "base/errors.hpp"

namespace paceline::bench {

std::string Order::line() const {
  return fmt::format("{} {} {} {} {} {} {} {} {}", task, to_string(transport), address, rank, workers, shards, bytes,
                     pieces, rounds);
}

Order Order::parse(const std::string& line) {
  Order order{.transport = Transport::automatic};
  std::string transport_name;
  std::istringstream words(line);
  words >> order.task >> transport_name >> order.address >> order.rank >> order.workers >> order.shards >>
      order.bytes >> order.pieces >> order.rounds;
  if (words) order.transport = transport_called(transport_name);
  if (!words || order.transport == Transport::automatic || order.workers > 64 || order.shards > 64 ||
      order.bytes > std::uint64_t{1} << 30 || order.pieces < 1 || order.pieces > 1000) {
    throw input_error("an order is malformed; run one version of paceline-bench on both sides");
  }
  return order;
}

}  // namespace paceline::bench

#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <paceline/error.hpp>

#include "kernels/reduce.hpp"

namespace paceline::communication {

using ByteSpan = std::span<std::byte>;

/// One call on a Communicator. It borrows its memory until `on_done`.
struct Request {
  enum class Kind : std::uint8_t {
    exchange,        ///< An input for each rank and an output from each: all-to-all, gathers, scatter and barrier.
    broadcast,       ///< One output, which `root` has.
    all_reduce,      ///< One output, which is the input too.
    reduce,          ///< The same, but only `root`'s changes.
    reduce_scatter,  ///< An input for each rank, and one output.
    send,            ///< One input, to `root`.
    receive,         ///< One output, from `root`.
  };
  static constexpr std::uint32_t any_rank = ~std::uint32_t{0};

  Kind kind = Kind::exchange;
  std::string call;             ///< As errors name it.
  std::uint64_t signature = 0;  ///< Calls that meet must have the same.
  std::vector<ByteSpan> inputs;
  std::vector<ByteSpan> outputs;
  std::uint32_t root = 0;  ///< A receive from `any_rank` leaves the sender here.
  std::int64_t tag = 0;
  kernels::DataType type = kernels::DataType::u8;
  kernels::ReduceOp op = kernels::ReduceOp::sum;

  /// Called once, on the loop.
  std::function<void(Request&)> on_done;
  std::optional<Error> error;

  [[nodiscard]] bool is_collective() const { return kind < Kind::send; }
};

using RequestPointer = std::shared_ptr<Request>;

}  // namespace paceline::communication

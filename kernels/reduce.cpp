#include "kernels/reduce.hpp"

#include <algorithm>
#include <array>
#include <type_traits>

#include "base/errors.hpp"
#include "kernels/half_floats.hpp"

namespace paceline::kernels {
namespace {

// The partial results of a block stay in the first cache.
constexpr std::size_t reduce_block = 1024;

template <class Element, class Accumulator = Element>
struct Native {
  using Stored = Element;
  using Wide = Accumulator;
  static Wide load(Stored value) { return value; }  // NOLINT(bugprone-signed-char-misuse): it is a number.
  static Stored store(Wide value) { return static_cast<Stored>(value); }
};

struct ReduceOperands {
  std::span<const std::byte* const> inputs;
  std::span<std::byte> output;
};

template <class Format>
void fold(const ReduceOperands& operands, auto combine, auto finish) {
  using Stored = typename Format::Stored;
  const auto count = operands.output.size() / sizeof(Stored);
  const auto input = [&](std::size_t index) { return reinterpret_cast<const Stored*>(operands.inputs[index]); };
  std::array<typename Format::Wide, reduce_block> partial;  // NOLINT(*-member-init)
  for (std::size_t start = 0; start < count; start += reduce_block) {
    const auto size = std::min(reduce_block, count - start);
    const Stored* first = input(0) + start;
    if (operands.inputs.size() == 1) {
      for (std::size_t at = 0; at < size; ++at) partial[at] = Format::load(first[at]);
    } else {
      const Stored* second = input(1) + start;
      for (std::size_t at = 0; at < size; ++at)
        partial[at] = combine(Format::load(first[at]), Format::load(second[at]));
    }
    for (std::size_t index = 2; index < operands.inputs.size(); ++index) {
      const Stored* next = input(index) + start;
      for (std::size_t at = 0; at < size; ++at) partial[at] = combine(partial[at], Format::load(next[at]));
    }
    Stored* output = reinterpret_cast<Stored*>(operands.output.data()) + start;
    for (std::size_t at = 0; at < size; ++at) output[at] = Format::store(finish(partial[at]));
  }
}

template <class Format>
void fold(const ReduceOperands& operands, auto combine) {
  fold<Format>(operands, combine, [](auto value) { return value; });
}

template <class Format>
void reduce_floats(ReduceOp op, const ReduceOperands& operands) {
  using Wide = typename Format::Wide;
  const auto add = [](Wide a, Wide b) { return a + b; };
  const auto count = static_cast<Wide>(operands.inputs.size());
  if (op == ReduceOp::sum) fold<Format>(operands, add);
  if (op == ReduceOp::mean) fold<Format>(operands, add, [count](Wide sum) { return sum / count; });
  if (op == ReduceOp::product) fold<Format>(operands, [](Wide a, Wide b) { return a * b; });
  // NOLINTBEGIN(misc-redundant-expression): only NaN differs from itself.
  if (op == ReduceOp::min) fold<Format>(operands, [](Wide a, Wide b) { return ((a <= b) | (a != a)) ? a : b; });
  if (op == ReduceOp::max) fold<Format>(operands, [](Wide a, Wide b) { return ((a >= b) | (a != a)) ? a : b; });
  // NOLINTEND(misc-redundant-expression)
}

template <class Integer>
void reduce_integers(ReduceOp op, const ReduceOperands& operands) {
  __extension__ using Exact = std::conditional_t < sizeof(Integer) == 8, __int128, std::int64_t > ;
  using Bits = std::make_unsigned_t<Integer>;  // Whose overflow is defined.
  const auto count = static_cast<Exact>(operands.inputs.size());
  switch (op) {
    case ReduceOp::sum:
      return fold<Native<Bits>>(operands, [](Bits a, Bits b) -> Bits { return a + b; });
    case ReduceOp::mean:
      return fold<Native<Integer, Exact>>(
          operands, [](Exact a, Exact b) { return a + b; }, [count](Exact sum) { return sum / count; });
    case ReduceOp::product:
      return fold<Native<Bits>>(operands, [](Bits a, Bits b) -> Bits { return 1U * a * b; });
    case ReduceOp::min:
      return fold<Native<Integer>>(operands, [](Integer a, Integer b) { return a < b ? a : b; });
    case ReduceOp::max:
      return fold<Native<Integer>>(operands, [](Integer a, Integer b) { return a > b ? a : b; });
    case ReduceOp::bit_and:
      return fold<Native<Bits>>(operands, [](Bits a, Bits b) -> Bits { return a & b; });
    case ReduceOp::bit_or:
      return fold<Native<Bits>>(operands, [](Bits a, Bits b) -> Bits { return a | b; });
    case ReduceOp::bit_xor:
      return fold<Native<Bits>>(operands, [](Bits a, Bits b) -> Bits { return a ^ b; });
  }
}

}  // namespace

std::size_t element_bytes(DataType type) {
  constexpr std::array<std::uint8_t, 13> sizes{4, 8, 2, 2, 1, 2, 4, 8, 1, 2, 4, 8, 1};
  return sizes.at(static_cast<std::size_t>(type));
}

bool can_reduce(DataType type, ReduceOp op) {
  return type <= DataType::bf16 ? op < ReduceOp::bit_and : type != DataType::boolean || op != ReduceOp::mean;
}

void reduce(DataType type, ReduceOp op, std::span<const std::byte* const> inputs, std::span<std::byte> output) {
  check(can_reduce(type, op) && !inputs.empty(), "a reduction has inputs, and suits their type");
  const ReduceOperands operands{inputs, output};
  switch (type) {
    case DataType::f32:
      return reduce_floats<Native<float>>(op, operands);
    case DataType::f64:
      return reduce_floats<Native<double>>(op, operands);
    case DataType::f16:
      return reduce_floats<Float16>(op, operands);
    case DataType::bf16:
      return reduce_floats<Bfloat16>(op, operands);
    case DataType::i8:
      return reduce_integers<std::int8_t>(op, operands);
    case DataType::i16:
      return reduce_integers<std::int16_t>(op, operands);
    case DataType::i32:
      return reduce_integers<std::int32_t>(op, operands);
    case DataType::i64:
      return reduce_integers<std::int64_t>(op, operands);
    case DataType::u8:
      return reduce_integers<std::uint8_t>(op, operands);
    case DataType::u16:
      return reduce_integers<std::uint16_t>(op, operands);
    case DataType::u32:
      return reduce_integers<std::uint32_t>(op, operands);
    case DataType::u64:
      return reduce_integers<std::uint64_t>(op, operands);
    case DataType::boolean:
      return reduce_integers<std::uint8_t>(op == ReduceOp::sum ? ReduceOp::bit_or : op, operands);
  }
}

}  // namespace paceline::kernels

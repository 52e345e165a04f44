// The update kernels and the codecs beside memcpy. Each counts the bytes that it reads and writes.

#include <cmath>
#include <cstring>
#include <random>

#include "bench/cases.hpp"
#include "kernels/codecs.hpp"
#include "kernels/update.hpp"
#include "runtime/partition/chunk_codec.hpp"
#include "transport/arena.hpp"

namespace paceline::bench {
namespace {

using kernels::UpdateStep;

struct Arrays {
  explicit Arrays(const benchmark::State& state) : count(static_cast<std::size_t>(state.range(0)) / sizeof(float)) {
    for (auto& arena : arenas) arena = Arena::allocate(count * sizeof(float), Sharing::none);
    for (std::size_t index = 0; index < arenas.size(); ++index)
      std::fill_n((*this)[index], count, index == 0 ? 1.0F : 0.0F);
  }
  float* operator[](std::size_t index) const { return arenas[index]->floats(); }

  std::size_t count;
  std::array<std::shared_ptr<Arena>, 4> arenas;  // The gradient, the weights, and two of state.
};

void finish(benchmark::State& state, std::int64_t passes, bool right) {
  if (!right) throw Error("a kernel gave a wrong result");
  state.SetBytesProcessed(state.iterations() * state.range(0) * passes);
  state.SetItemsProcessed(state.iterations() * state.range(0) / std::int64_t{sizeof(float)});
}

void copy(benchmark::State& state) {
  const Arrays arrays(state);
  while (state.KeepRunning()) {
    std::memcpy(arrays[1], arrays[0], arrays.count * sizeof(float));
    benchmark::ClobberMemory();
  }
  finish(state, 2, arrays[1][arrays.count - 1] == 1);
}

void peak(benchmark::State& state) {
  const Arrays arrays(state);
  arrays[0][arrays.count - 1] = -2;
  float found = 0;
  while (state.KeepRunning()) found = kernels::peak({arrays[0], arrays.count});
  finish(state, 1, found == 2);
}

// The result must be that of the same updates on one element alone.
void update(benchmark::State& state, const UpdateStep& step, std::size_t slots) {
  const Arrays arrays(state);
  const std::array terms{kernels::Term{arrays[0]}};
  const auto operands = [&](float* weights, float* first, float* second, std::size_t count) {
    return kernels::Operands{
        terms, weights, weights, {slots > 0 ? first : nullptr, slots > 1 ? second : nullptr}, count};
  };
  while (state.KeepRunning()) kernels::update(step, operands(arrays[1], arrays[2], arrays[3], arrays.count));
  std::array<float, 3> alone{};
  for (auto left = state.iterations(); left > 0; --left)
    kernels::update(step, operands(alone.data(), &alone[1], &alone[2], 1));
  finish(state, 3 + 2 * static_cast<std::int64_t>(slots), alone[0] < 0 && arrays[1][arrays.count - 1] == alone[0]);
}

// A codec counts its floats only once, so compare it with memcpy by items_per_second.
template <kernels::Half Kind>
void cast(benchmark::State& state, bool widens) {
  const Arrays arrays(state);
  const auto exponent = kernels::fp16_exponent(1);
  auto* codes = reinterpret_cast<std::int16_t*>(arrays[2]);
  const kernels::Narrow<Kind> narrow{arrays[0], codes, exponent};
  const kernels::Widen<Kind> widen{codes, arrays[1], exponent};
  kernels::run_vectors(arrays.count, narrow);
  kernels::run_vectors(arrays.count, widen);
  while (state.KeepRunning())
    widens ? kernels::run_vectors(arrays.count, widen) : kernels::run_vectors(arrays.count, narrow);
  finish(state, 1, arrays[0][arrays.count - 1] == 0 && arrays[1][arrays.count - 1] == 1);
}

// All that a worker does to a push of normal draws: the test for NaN, the residual and the code.
void encode_pushes(benchmark::State& state, Codec codec) {
  const Arrays arrays(state);
  std::mt19937 random;
  std::generate_n(arrays[0], arrays.count,
                  [&, draw = std::normal_distribution<float>()]() mutable { return draw(random); });
  TableSpec spec{.tensors = {{"t", {arrays.count}}}, .chunk_bytes = 256 << 10};
  spec.plan.consistency.compression.codec = codec;
  ChunkCodec pushes(spec, ChunkCodec::Direction::push);
  const Layout layout(spec, 1);
  auto* payload = reinterpret_cast<std::byte*>(arrays[2]);
  const auto encode_chunk = [&](const Chunk& chunk) {
    if (!ChunkCodec::can_carry(chunk, 1, arrays[0] + chunk.offset)) throw Error("a codec refused a finite push");
    pushes.encode(chunk, 1, arrays[0] + chunk.offset, nullptr, arrays[1] + chunk.offset,
                  payload + chunk.offset_bytes());
  };
  while (state.KeepRunning()) std::ranges::for_each(layout.chunks, encode_chunk);
  const Chunk& chunk = layout.chunks.front();
  std::fill_n(arrays[1], chunk.count, 0);
  encode_chunk(chunk);
  const bool is_sound = pushes.decode(chunk, 1, {payload, pushes.payload_bytes(chunk, 1)}, arrays[1], true);
  finish(state, 1, is_sound && std::equal(arrays[0], arrays[0] + chunk.count, arrays[1]));
}

}  // namespace

void register_kernel_cases() {
  using benchmark::RegisterBenchmark;
  for (auto* added : {RegisterBenchmark("kernel/memcpy", copy), RegisterBenchmark("kernel/peak", peak),
                      RegisterBenchmark("kernel/sgd", update, kernels::SgdStep{.rate = 0.1F}, 0),
                      RegisterBenchmark("kernel/momentum", update, kernels::SgdStep{.rate = 0.1F, .momentum = 0.9F}, 1),
                      RegisterBenchmark("kernel/adam", update, kernels::AdamStep{0.1F, 0.1F, 0.001F, 1, 1e-8F}, 2),
                      RegisterBenchmark("kernel/adagrad", update, kernels::AdaGradStep{.rate = 0.1F, .eps = 1e-10F}, 1),
                      RegisterBenchmark("kernel/to_bf16", cast<kernels::Half::bf16>, false),
                      RegisterBenchmark("kernel/from_bf16", cast<kernels::Half::bf16>, true),
                      RegisterBenchmark("kernel/to_fp16", cast<kernels::Half::fp16>, false),
                      RegisterBenchmark("kernel/from_fp16", cast<kernels::Half::fp16>, true),
                      RegisterBenchmark("kernel/encode_bf16", encode_pushes, Codec::bf16),
                      RegisterBenchmark("kernel/encode_fp16", encode_pushes, Codec::fp16),
                      RegisterBenchmark("kernel/encode_int8", encode_pushes, Codec::int8),
                      RegisterBenchmark("kernel/encode_int4", encode_pushes, Codec::int4),
                      RegisterBenchmark("kernel/encode_top_k", encode_pushes, Codec::top_k)}) {
    added->Arg(256 << 10)->Arg(100 << 20)->Unit(benchmark::kMicrosecond);  // A chunk in cache, and a table in memory.
  }
}

}  // namespace paceline::bench

// The update kernels beside memcpy. Each counts the bytes that it reads and writes.

#include <cmath>
#include <cstring>

#include "bench/cases.hpp"
#include "kernels/update.hpp"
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

}  // namespace

void register_kernel_cases() {
  using benchmark::RegisterBenchmark;
  for (auto* added :
       {RegisterBenchmark("kernel/memcpy", copy), RegisterBenchmark("kernel/peak", peak),
        RegisterBenchmark("kernel/sgd", update, kernels::SgdStep{.rate = 0.1F}, 0),
        RegisterBenchmark("kernel/momentum", update, kernels::SgdStep{.rate = 0.1F, .momentum = 0.9F}, 1),
        RegisterBenchmark("kernel/adam", update, kernels::AdamStep{0.1F, 0.1F, 0.001F, 1, 1e-8F}, 2),
        RegisterBenchmark("kernel/adagrad", update, kernels::AdaGradStep{.rate = 0.1F, .eps = 1e-10F}, 1)}) {
    added->Arg(256 << 10)->Arg(100 << 20)->Unit(benchmark::kMicrosecond);  // A chunk in cache, and a table in memory.
  }
}

}  // namespace paceline::bench

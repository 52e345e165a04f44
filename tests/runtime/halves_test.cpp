// Tensors whose floats each hold two 16-bit values.

#include <cstring>

#include "kernels/half_floats.hpp"
#include "tests/runtime/simulation.hpp"
#include "tests/runtime/toy_model.hpp"
#include "tests/support/expect_error.hpp"

namespace paceline::test {
namespace {

using testing::IsEmpty;

// Every code, with the subnormal ones, infinities and NaN, and a few more for an odd number of floats.
constexpr std::size_t half_values = (1 << 16) + 6;

std::uint16_t code_of(std::uint32_t rank, std::uint64_t clock, std::size_t at) {
  return static_cast<std::uint16_t>(at + std::size_t{rank} * (at % 5 == 0 ? 0x8001 : 37) + clock);
}

template <class Format>
void expect_the_mean_of_floats_rounded_once(Halves halves, std::uint32_t workers) {
  Simulation world(workers);
  const std::vector<TensorSpec> tensors{{.name = "halves", .shape = {half_values / 2}, .halves = halves},
                                        {.name = "floats", .shape = {half_values}}};
  const auto work = [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", tensors, Mean{}, bsp());
    std::vector<std::uint16_t> codes(half_values);
    while (table.clock() < 3) {
      for (std::size_t at = 0; at < half_values; ++at) {
        codes[at] = code_of(worker.rank(), table.clock(), at);
        table.gradient(1)[at] = Format::load(codes[at]);
      }
      std::memcpy(table.gradient(0).data(), codes.data(), table.gradient(0).size_bytes());
      if (table.clock() == 1 && worker.rank() == 0) world.kill("shard 1");
      co_await table.push_pull(10 + worker.rank());
      std::memcpy(codes.data(), table.weights(0).data(), table.weights(0).size_bytes());
      std::size_t wrong = 0;
      for (std::size_t at = 0; at < half_values; ++at) {
        const float mean = table.weights(1)[at];
        const bool is_right = std::isnan(mean) ? std::isnan(Format::load(codes[at])) : codes[at] == Format::store(mean);
        wrong += is_right ? 0 : 1;
      }
      EXPECT_EQ(wrong, 0U) << "at clock " << table.clock();
    }
  };
  Options options = job_of(workers, 2);
  options.chunk_bytes = 20'000;
  auto errors = world.run(options, work);
  errors.erase("shard 1");
  EXPECT_THAT(errors, IsEmpty());
}

TEST(Halves, GetTheMeanOfFloatsRoundedOnceEvenIfAShardIsLost) {
  for (const std::uint32_t workers : {1, 2, 5}) {
    expect_the_mean_of_floats_rounded_once<kernels::Bfloat16>(Halves::bf16, workers);
    expect_the_mean_of_floats_rounded_once<kernels::Float16>(Halves::fp16, workers);
  }
}

awaitable<std::string> refusal_of_plan(auto operation) {
  try {
    co_await std::move(operation);
    co_return "";
  } catch (const Error& error) {
    co_return error.what();
  }
}

TEST(Halves, AreRefusedUnderAnyPlanThatWouldTakeThemForFloats) {
  Simulation world(1);
  const std::vector<TensorSpec> tensors{{.name = "a", .shape = {3}, .halves = Halves::bf16}};
  Consistency compressed = bsp();
  compressed.compression = {Codec::bf16};
  const auto work = [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", tensors, Mean{}, bsp());
    std::vector<std::string> refusals;
    refusals.push_back(co_await refusal_of_plan(worker.dense("u", tensors, Add{}, bsp())));
    refusals.push_back(co_await refusal_of_plan(worker.dense("u", tensors, Mean{}, allreduce())));
    refusals.push_back(co_await refusal_of_plan(worker.dense("u", tensors, Mean{}, compressed)));
    refusals.push_back(co_await refusal_of_plan(worker.replan(table, Sgd{}, asp())));
    EXPECT_THAT(refusals, testing::Each(HasSubstr("needs the rule Mean under bsp")));
  };
  EXPECT_THAT(world.run(job_of(1), work), IsEmpty());
}

}  // namespace
}  // namespace paceline::test

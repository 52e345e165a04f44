// Steps that exchange one fragment of a table, as streaming DiLoCo takes them.

#include "tests/runtime/simulation.hpp"
#include "tests/runtime/toy_model.hpp"
#include "tests/support/expect_error.hpp"

namespace paceline::test {
namespace {

using testing::Each;
using testing::IsEmpty;

constexpr std::uint32_t fragment_count = 3;
const std::vector<TensorSpec> layers{{"a", {3000}}, {"b", {2900}}, {"c", {70}}, {"d", {1500}}, {"e", {1600}}};

Consistency in_fragments(Codec codec = Codec::none) {
  Consistency consistency = bsp();
  consistency.fragments = fragment_count;
  consistency.compression.codec = codec;
  return consistency;
}

awaitable<void> stream(Table table, std::uint32_t rank, std::uint64_t until) {
  while (table.clock() < until) {
    fill_toy_gradient(table, rank);
    Step step = table.begin_fragment(table.clock() % fragment_count, 1);
    co_await step.finish();
  }
}

TEST(Fragments, OneTravelsWhileTheProgramComputesAndNoOtherIsTouched) {
  Simulation world(0);
  const auto errors = world.run(job_of(2, 2), [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", layers, Add{}, in_fragments());
    EXPECT_EQ(table.fragment_of(4) + table.fragment_of(3), 0U);
    EXPECT_EQ(table.fragment_of(1), 1U);
    EXPECT_EQ(table.fragment_of(0), 2U);
    fill_gradient(table, 1);
    const_cast<float&>(table.weights(1)[5]) = 9;
    const auto carried = world.bytes_carried;
    Step step = table.begin_fragment(2, 1);
    step.ready(0);
    co_await world.sleep(200ms);
    const auto computed = world.elapsed();
    const StepResult result = co_await step.finish();
    EXPECT_EQ(world.elapsed(), computed);
    EXPECT_EQ(result.bytes_pushed, 3000 * sizeof(float));
    EXPECT_LT(world.bytes_carried - carried, 7 * result.bytes_pushed);  // Two pushes, two pulls and the backup's.
    EXPECT_THAT(table.weights(0), Each(2.0F));
    EXPECT_THAT(table.weights(3), Each(0.0F));
    EXPECT_EQ(table.weights(1)[5], 9);
    EXPECT_EQ(table.samples(), 2U);
    EXPECT_THAT(error_of([&] { (void)table.begin_fragment(3, 1); }), HasSubstr("there is no fragment 3"));
  });
  EXPECT_THAT(errors, IsEmpty());
}

TEST(Fragments, AResumeOrAFailoverBetweenTwoKeepsEachOnesWeightsAndMomentum) {
  for (const Codec codec : {Codec::none, Codec::int4}) {
    Snapshot half;
    const auto train = [&](std::uint32_t shards, std::string_view event) {
      Simulation world(shards);
      Snapshot end;
      auto errors = world.run(job_of(2, shards), [&](Worker& worker) -> awaitable<void> {
        const Sgd outer{.lr = 1, .momentum = 0.5F, .nesterov = true};
        const Table table = co_await worker.dense("t", layers, outer, in_fragments(codec));
        if (event == "resume") co_await worker.load(half);
        co_await stream(table, worker.rank(), 4);
        if (event == "save") half = co_await worker.snapshot();
        if (event == "failover") world.schedule("", 1ms, [&] { world.kill("shard 1"); });
        co_await stream(table, worker.rank(), 11);
        end = co_await worker.snapshot();
      });
      errors.erase("shard 1");
      EXPECT_THAT(errors, IsEmpty());
      std::vector<std::vector<float>> arrays;
      for (const auto& [name, tensor] : end.tables.at("t").tensors) {
        EXPECT_EQ(tensor.steps, name == "a" ? 3U : 4U) << name;
        arrays.insert(arrays.end(), {tensor.weights, tensor.slots.at("momentum_buffer")});
      }
      return arrays;
    };
    const auto expected = train(1, "");
    for (const auto* event : {"save", "resume", "failover"}) EXPECT_TRUE(train(3, event) == expected) << event;
  }
}

}  // namespace
}  // namespace paceline::test

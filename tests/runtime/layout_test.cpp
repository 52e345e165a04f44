#include "runtime/wire/layout.hpp"

#include <algorithm>
#include <cmath>

#include "tests/support/property.hpp"

namespace paceline::test {
namespace {

TEST(Layout, ChunksCoverEveryTensorOnceWithinTheirLimits) {
  expect_property([] {
    TableSpec spec{.chunk_bytes = *rc::gen::inRange(4096U, 40000U)};
    const auto size = rc::gen::oneOf(rc::gen::inRange<std::size_t>(0, 20), rc::gen::inRange<std::size_t>(0, 30000));
    for (const auto count : *rc::gen::container<std::vector<std::size_t>>(size)) spec.tensors.push_back({"", {count}});
    spec.plan.consistency.fragments = *rc::gen::element(1U, 1U, 2U, 7U);
    const auto shards = *rc::gen::inRange(1U, 6U);
    const Layout layout(spec, shards);

    std::vector<std::size_t> covered(spec.tensors.size());
    std::vector<std::size_t> loads(shards);
    std::size_t end = 0;
    for (const Chunk& chunk : layout.chunks) {
      RC_ASSERT(chunk.offset >= end && chunk.offset_bytes() % 64 == 0U);
      RC_ASSERT(chunk.bytes() <= spec.chunk_bytes && chunk.segments.size() <= max_segments);
      end = chunk.offset + chunk.count;
      loads.at(chunk.owner) += chunk.bytes();
      for (const Segment& segment : chunk.segments) {
        RC_ASSERT(chunk.offset + segment.offset == layout.tensor_offsets[segment.tensor] + covered[segment.tensor]);
        RC_ASSERT(segment.count > 0U && segment.offset + segment.count <= chunk.count);
        RC_ASSERT(chunk.fragment == layout.tensor_fragments[segment.tensor]);
        covered[segment.tensor] += segment.count;
      }
    }
    RC_ASSERT(end * sizeof(float) <= layout.bytes);
    for (std::size_t tensor = 0; tensor < covered.size(); ++tensor)
      RC_ASSERT(covered[tensor] == spec.tensors[tensor].count());
    RC_ASSERT(std::ranges::max(loads) - std::ranges::min(loads) <= spec.chunk_bytes);
  });
}

TEST(Layout, ChunksAndWindowFitASlowLinkAndOnlyThat) {
  const auto fitted = [](LinkSpeed speed, std::uint32_t window = 0) {
    TableSpec spec{.chunk_bytes = 262144, .window = window};
    fit_to_link(spec, speed, 8);
    return std::pair(spec.chunk_bytes, spec.window);
  };
  using Fit = std::pair<std::uint64_t, std::uint32_t>;
  EXPECT_EQ(fitted({12.5e6, 0}), Fit(8192, 2));
  EXPECT_EQ(fitted({12.5e6, 0}, 5), Fit(8192, 5));
  EXPECT_EQ(fitted({128e6, 0}), Fit(80000, 2));
  EXPECT_EQ(fitted({12.5e9, 0}), Fit(262144, 0));
  EXPECT_EQ(fitted({std::nan(""), 0}), Fit(262144, 0));
}

TEST(Layout, TheWindowCoversFourRoundTripsOfALongLink) {
  const auto in_flight = [](LinkSpeed speed, Codec codec = Codec::none) {
    TableSpec spec{.chunk_bytes = 262144};
    spec.plan.consistency.compression.codec = codec;
    fit_to_link(spec, speed, 4);
    return static_cast<double>(spec.chunk_bytes * spec.window);
  };
  for (const double rate : {1.25e6, 12.5e6, 125e6}) EXPECT_NEAR(in_flight({rate, 0.05}) / (rate * 0.2 / 4), 1.1, 0.1);
  EXPECT_NEAR(in_flight({12.5e6, 0.05}, Codec::int4) / 7.5 / (12.5e6 * 0.2 / 4), 1.1, 0.1);
  EXPECT_EQ(in_flight({12.5e6, 0.05, true}), 32 * 262144);
}

TEST(Layout, OffsetsPassFourGibibytes) {
  const TableSpec spec{.tensors = {{"", {(std::size_t{1} << 30) + 1}}}, .chunk_bytes = std::size_t{1} << 20};
  const Chunk last = Layout(spec, 3).chunks.back();
  EXPECT_EQ(last.offset_bytes() + last.bytes(), (std::size_t{4} << 30) + 4);
}

}  // namespace
}  // namespace paceline::test

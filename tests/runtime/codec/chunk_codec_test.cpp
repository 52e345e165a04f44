#include "runtime/partition/chunk_codec.hpp"

#include <random>

#include <gmock/gmock.h>

namespace paceline::test {
namespace {

TableSpec spec_with(Codec codec, double share, std::vector<TensorShape> tensors) {
  TableSpec spec{.tensors = std::move(tensors), .chunk_bytes = 40'000};
  spec.plan.consistency.compression = {codec, share};
  return spec;
}

// Each round must move exactly the residual and the push, as floats add them, into the payload and the new residual.
TEST(ChunkCodec, WhatWasSentPlusTheResidualEqualsWhatWasGiven) {
  for (std::uint32_t seed = 0; seed < (PACELINE_SANITIZED ? 10 : 250); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    std::vector<TensorShape> tensors(1 + random() % 6);
    for (auto& tensor : tensors)
      tensor = {"", {random() % 2 == 0 ? random() % 200 : random() % 40'000}, 0, random() % 5 == 0};
    const auto spec = spec_with(static_cast<Codec>(1 + seed % 5), std::array{1e-9, 0.01, 0.5}[random() % 3], tensors);
    ChunkCodec codec(spec, random() % 2 == 0 ? ChunkCodec::Direction::push : ChunkCodec::Direction::pull);
    for (const Chunk& chunk : Layout(spec, 1 + random() % 3).chunks) {
      std::vector<float> residual(chunk.count);
      for (int round = 0; round < 4; ++round) {
        std::vector<float> given(chunk.count);
        std::normal_distribution<float> draw(0, std::array{1e-20F, 1.0F, 1e6F, 1e25F}[random() % 4]);
        std::ranges::generate(given, [&] { return draw(random); });
        const std::uint64_t used = random();
        auto expected = residual;
        for (std::size_t i = 0; i < chunk.segments.size(); ++i) {
          for (std::size_t at = 0; at < chunk.segments[i].count * (used >> i & 1); ++at) {
            expected[chunk.segments[i].offset + at] += given[chunk.segments[i].offset + at];
          }
        }
        std::vector<std::byte> payload(codec.payload_bytes(chunk, used));
        ASSERT_LE(payload.size(), chunk.bytes());
        ASSERT_TRUE(ChunkCodec::can_carry(chunk, used, given.data()));
        codec.encode(chunk, used, given.data(), nullptr, residual.data(), payload.data());
        auto sum = residual;
        ASSERT_TRUE(codec.decode(chunk, used, payload, sum.data(), true));
        ASSERT_TRUE(sum == expected);
      }
    }
  }
}

TEST(ChunkCodec, TheSimulatorsSharesAreThoseOfRealPayloads) {
  for (const auto name : codec_names().subspan(1)) {
    const auto spec = spec_with(codec_called(name), 0.01, {{"", {16384}}});
    const Chunk chunk = Layout({.tensors = spec.tensors, .chunk_bytes = 65536}, 1).chunks.at(0);
    const auto share = [&](ChunkCodec::Direction way) {
      return static_cast<double>(ChunkCodec(spec, way).payload_bytes(chunk, 1)) / 65536;
    };
    const auto [push, pull] = wire_shares(spec.plan.consistency.compression);
    EXPECT_NEAR(share(ChunkCodec::Direction::push), push, 0.01 * push) << name;
    EXPECT_NEAR(share(ChunkCodec::Direction::pull), pull, 0.01 * pull) << name;
  }
}

TEST(ChunkCodec, AMalformedPayloadIsFoundAndWritesNothingElsewhere) {
  for (const Codec kind : {Codec::fp16, Codec::top_k}) {
    const auto spec = spec_with(kind, 0.01, {{"", {5000}}});
    const ChunkCodec codec(spec, ChunkCodec::Direction::push);
    const Chunk chunk = Layout(spec, 1).chunks.front();
    std::vector<std::byte> payload(codec.payload_bytes(chunk, 1));
    std::vector<float> to(chunk.count);
    const auto set = [&](std::uint16_t exponent, std::uint16_t place) {
      std::memcpy(&payload[kind == Codec::fp16 ? 0 : payload.size() - 2], kind == Codec::fp16 ? &exponent : &place, 2);
    };
    set(223, 4999);
    EXPECT_TRUE(codec.decode(chunk, 1, payload, to.data(), false));
    EXPECT_FALSE(codec.decode(chunk, 1, std::span(payload).first(payload.size() - 4), to.data(), false));
    set(224, 5000);
    EXPECT_FALSE(codec.decode(chunk, 1, payload, to.data(), false));
  }
}

}  // namespace
}  // namespace paceline::test

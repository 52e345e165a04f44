#include "runtime/partition/chunk_codec.hpp"

#include <algorithm>
#include <cmath>

#include "runtime/partition/updater.hpp"

namespace paceline {
namespace {

using kernels::Half;

// A shorter block, as of a last layer's bias, travels as it is.
constexpr std::size_t least_coded_floats = 64;
// So does a tensor up to this under top-k. Biases and the like cost few bytes, and a model suffers most when they wait.
constexpr std::size_t most_spared_floats = 4096;
// A residual comes to at most some thousand times what it is given.
constexpr float most_carried = 0x1p100F;

// Of the scales, which come before the codes.
std::size_t scale_bytes(std::size_t count) {
  return round_up(round_up(count, kernels::scale_group) / kernels::scale_group * sizeof(std::uint16_t), sizeof(float));
}

template <int Bits>
std::size_t integer_bytes(std::size_t count) {
  return scale_bytes(count) + round_up(count, kernels::scale_group) * Bits / 8;
}

template <int Bits>
void encode_integers(float* values, std::size_t count, std::byte* to) {
  run_vectors(kernels::Quantise<Bits>{values, reinterpret_cast<std::uint16_t*>(to),
                                      reinterpret_cast<std::uint8_t*>(to + scale_bytes(count)), count});
}

template <int Bits>
void decode_integers(const std::byte* from, std::size_t count, float* to, bool adds) {
  run_vectors(count,
              kernels::Dequantise<Bits>{reinterpret_cast<const std::uint16_t*>(from),
                                        reinterpret_cast<const std::uint8_t*>(from + scale_bytes(count)), to, adds});
}

}  // namespace

ChunkCodec::ChunkCodec(const TableSpec& spec, Direction direction)
    : codec_(spec.plan.consistency.compression.codec),
      share_(spec.plan.consistency.compression.share),
      space_(block_floats(codec_)),
      taken_(block_floats(codec_)) {
  if (direction == Direction::pull) share_ = top_k_pull_share(share_);
  for (const TensorShape& tensor : spec.tensors) {
    is_exact_.push_back(tensor.is_exact || (codec_ == Codec::top_k && tensor.count() <= most_spared_floats));
  }
}

bool ChunkCodec::can_carry(const Chunk& chunk, std::uint64_t used, const float* values) {
  return peak_of_used(chunk, values, used) <= most_carried;
}

std::size_t ChunkCodec::for_each_block(const Chunk& chunk, std::uint64_t used, const auto& visit) const {
  std::size_t bytes = 0;
  for (std::size_t i = 0; i < chunk.segments.size(); ++i) {
    const Segment& segment = chunk.segments[i];
    for (std::size_t at = 0; has_bit(used, i) && at < segment.count; at += block_floats(codec_)) {
      const auto count = std::min(block_floats(codec_), segment.count - at);
      const Codec codec = is_exact_[segment.tensor] || count < least_coded_floats ? Codec::none : codec_;
      const auto taken = static_cast<std::size_t>(std::ceil(share_ * static_cast<double>(count)));
      visit(Block{codec, segment.offset + at, count, taken, bytes});
      if (codec == Codec::none) bytes += count * sizeof(float);
      if (codec == Codec::int8) bytes += integer_bytes<8>(count);
      if (codec == Codec::int4) bytes += integer_bytes<4>(count);
      if (codec == Codec::fp16) bytes += sizeof(std::int32_t);
      if (codec == Codec::top_k) bytes += 2 * taken * sizeof(std::int16_t);
      if (codec == Codec::bf16 || codec == Codec::fp16) bytes += round_up(count * sizeof(std::int16_t), sizeof(float));
    }
  }
  return bytes;
}

std::size_t ChunkCodec::payload_bytes(const Chunk& chunk, std::uint64_t used) const {
  return for_each_block(chunk, used, [](const Block& /*block*/) {});
}

void ChunkCodec::encode(const Chunk& chunk, std::uint64_t used, const float* values, const float* base, float* residual,
                        std::byte* payload) {
  for_each_block(chunk, used, [&](const Block& block) {
    float* sum = residual + block.offset;
    std::array<kernels::Term, 2> terms{{{values + block.offset}}};
    if (base != nullptr) terms[1] = {base + block.offset, -1};
    const float peak = kernels::update(kernels::AddStep{},
                                       {std::span(terms).first(base != nullptr ? 2 : 1), sum, sum, {}, block.count});
    auto* floats = reinterpret_cast<float*>(payload + block.start_bytes);
    if (block.codec == Codec::none) {
      std::copy_n(sum, block.count, floats);
      std::fill_n(sum, block.count, 0);
    } else if (block.codec == Codec::bf16) {
      run_vectors(block.count, kernels::Narrow<Half::bf16>{sum, reinterpret_cast<std::int16_t*>(floats)});
    } else if (block.codec == Codec::fp16) {
      const std::int32_t exponent = kernels::fp16_exponent(peak);
      std::memcpy(floats, &exponent, sizeof exponent);
      run_vectors(block.count, kernels::Narrow<Half::fp16>{sum, reinterpret_cast<std::int16_t*>(floats + 1), exponent});
    } else if (block.codec == Codec::int8) {
      encode_integers<8>(sum, block.count, payload + block.start_bytes);
    } else if (block.codec == Codec::int4) {
      encode_integers<4>(sum, block.count, payload + block.start_bytes);
    } else {
      encode_largest(block, sum, peak, reinterpret_cast<std::int16_t*>(floats));
    }
  });
}

void ChunkCodec::encode_largest(const Block& block, float* sum, float peak, std::int16_t* codes) {
  auto* places = reinterpret_cast<std::uint16_t*>(codes + block.taken);
  kernels::sift_block({sum, taken_.data(), places, block.count, block.taken}, peak, space_);
  run_vectors(block.taken, kernels::Narrow<Half::bf16>{taken_.data(), codes});
  for (std::size_t at = 0; at < block.taken; ++at) sum[places[at]] = taken_[at];
}

bool ChunkCodec::decode(const Chunk& chunk, std::uint64_t used, std::span<const std::byte> payload, float* to,
                        bool adds) const {
  bool is_sound = payload.size() == payload_bytes(chunk, used) &&
                  reinterpret_cast<std::uintptr_t>(payload.data()) % alignof(float) == 0;
  for_each_block(chunk, used, [&](const Block& block) {
    is_sound = is_sound && decode_block(block, &payload[block.start_bytes], to + block.offset, adds);
  });
  return is_sound;
}

// What is checked is read once, since on shared memory the sender could change it.
bool ChunkCodec::decode_block(const Block& block, const std::byte* from, float* to, bool adds) {
  const auto* floats = reinterpret_cast<const float*>(from);
  if (block.codec == Codec::none) {
    for (std::size_t at = 0; at < block.count; ++at) to[at] = adds ? to[at] + floats[at] : floats[at];
  } else if (block.codec == Codec::bf16) {
    run_vectors(block.count, kernels::Widen<Half::bf16>{reinterpret_cast<const std::int16_t*>(from), to, 0, adds});
  } else if (block.codec == Codec::fp16) {
    const std::int32_t exponent = *reinterpret_cast<const volatile std::int32_t*>(from);
    if (exponent < 0 || exponent > kernels::max_fp16_exponent) return false;
    run_vectors(block.count,
                kernels::Widen<Half::fp16>{reinterpret_cast<const std::int16_t*>(floats + 1), to, exponent, adds});
  } else if (block.codec == Codec::int8) {
    decode_integers<8>(from, block.count, to, adds);
  } else if (block.codec == Codec::int4) {
    decode_integers<4>(from, block.count, to, adds);
  } else {
    if (!adds) std::fill_n(to, block.count, 0);
    const auto* codes = reinterpret_cast<const std::int16_t*>(from);
    const auto* places = reinterpret_cast<const volatile std::uint16_t*>(codes + block.taken);
    for (std::size_t at = 0; at < block.taken; ++at) {
      const std::size_t place = places[at];
      if (place >= block.count) return false;
      kernels::Widen<Half::bf16>{codes + at, to + place, 0, true}(0);
    }
  }
  return true;
}

}  // namespace paceline

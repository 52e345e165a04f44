#include "runtime/partition/dense_partition.hpp"

#include <cmath>

namespace paceline {
namespace {

constexpr const char* pull_residual_slot = "pull_residual";
// Stands for every slot of momentum that the rule has.
constexpr const char* momentum_slots = "*";
// No residual of ours comes near it, so one beyond it is from elsewhere, and is dropped.
constexpr float largest_residual = 0x1p120F;

}  // namespace

DensePartition::DensePartition(TableSpec spec, Layout own, std::shared_ptr<WeightStore> store, std::string slot)
    : spec_(std::move(spec)), layout_(std::move(own)), store_(std::move(store)), slot_(std::move(slot)) {
  if (!slot_.empty()) spec_.plan = {};
  reset();
}

void DensePartition::reset() {
  preserve_all();
  const bool is_new = !updater_;
  updater_ = std::make_unique<Updater>(spec_.plan, layout_.chunks, 0, *store_);
  updater_->set_members(members_.first, members_.second);
  if (is_compressed(spec_.plan) && spec_.plan.consistency.in_rounds) pull_residual_ = updater_->new_array();
  for (std::size_t chunk = 0; !is_new && !slot_.empty() && chunk < units(); ++chunk) {
    std::fill_n(weights_to_change(chunk), layout_.chunks[chunk].count, 0);
  }
}

void DensePartition::set_members(std::uint32_t workers, const std::vector<Rank>& members) {
  if (has_slot_per_worker(spec_.plan) && members != members_.second) preserve_all();
  members_ = {workers, members};
  updater_->set_members(workers, members);
}

float* DensePartition::weights_to_change(std::size_t chunk) {
  const float* old = store_->weights(chunk);
  float* weights = store_->next_version(chunk);
  if (weights != old) std::copy_n(old, layout_.chunks[chunk].count, weights);
  return weights;
}

void DensePartition::retire(const Plan& next) {
  preserve_all();
  next_ = next;
  for (std::size_t chunk = 0; pull_residual_ && updater_->stores() && chunk < units(); ++chunk) {
    float* weights = weights_to_change(chunk);
    std::transform(weights, weights + layout_.chunks[chunk].count, pull_residual(chunk), weights, std::plus());
  }
  pull_residual_.reset();
}

void DensePartition::copy(std::size_t chunk, const Selection& /*selection*/, std::deque<Block>& to) const {
  const Chunk& layout = layout_.chunks[chunk];
  const bool keeps_rule = !next_ || has_same_rule(spec_.plan, *next_);
  const bool takes_mean = next_ && has_slot_per_worker(spec_.plan) != has_slot_per_worker(*next_);
  for (std::size_t at = 0; at < layout.segments.size(); ++at) {
    const auto [tensor, offset, count, halves] = layout.segments[at];
    const auto start = layout.offset + offset - layout_.tensor_offsets[tensor];
    const auto add = [&](const std::string& slot, const float* values) {
      const auto steps = keeps_rule && slot.empty() ? std::optional(updater_->steps(chunk)[at]) : std::nullopt;
      to.emplace_back(DenseBlock{spec_.name, spec_.tensors[tensor].name, slot, start, steps, {values, values + count}});
    };
    add(slot_, store_->weights(chunk) + offset);
    if (pull_residual_) add(pull_residual_slot, pull_residual(chunk) + offset);
    std::vector<kernels::Term> momenta;
    for (std::size_t slot = 0; keeps_rule && slot < updater_->slots().size(); ++slot) {
      const float* values = updater_->slot(slot, chunk);
      if (values == nullptr) continue;
      const Slot& kind = updater_->slots()[slot];
      takes_mean && !kind.holds_squares ? momenta.push_back({values + offset}) : add(kind.name, values + offset);
    }
    if (momenta.empty()) continue;
    for (kernels::Term& term : momenta) term.weight = 1 / static_cast<float>(momenta.size());
    std::vector<float> mean(count);
    kernels::update(kernels::SumStep{}, {momenta, mean.data(), mean.data(), {}, count});
    add(momentum_slots, mean.data());
  }
}

std::uint64_t DensePartition::install(const Block& block) {
  const auto* dense = std::get_if<DenseBlock>(&block);
  if (dense == nullptr) throw running_error("table '{}' has no rows", spec_.name);
  for (const auto& place : layout_.overlaps(*dense)) install(*dense, place);
  return 0;
}

// A slot that the rule lacks is passed over.
void DensePartition::install(const DenseBlock& block, const Layout::Overlap& place) {
  const auto values = std::span(block.values).subspan(place.in_block, place.count);
  const float peak = updater_->stores() || !block.slot.empty() ? kernels::peak(values) : 0;
  if (!std::isfinite(peak)) throw running_error("tensor '{}' was given a value that is not finite", block.tensor);
  const bool is_residual = block.slot == pull_residual_slot || !slot_.empty();
  if (is_residual && peak > largest_residual) return;
  preserve(place.chunk);
  if (!is_residual) updater_->raise_peak(place.chunk, peak);
  if (block.steps) updater_->steps(place.chunk)[place.segment] = *block.steps;
  if (block.slot == slot_) std::ranges::copy(values, weights_to_change(place.chunk) + place.in_chunk);
  if (block.slot == pull_residual_slot && pull_residual_)
    std::ranges::copy(values, pull_residual(place.chunk) + place.in_chunk);
  for (std::size_t slot = 0; slot < updater_->slots().size(); ++slot) {
    const Slot& kind = updater_->slots()[slot];
    float* to = updater_->slot(slot, place.chunk);
    if (to == nullptr || (block.slot != kind.name && (block.slot != momentum_slots || kind.holds_squares))) continue;
    if (kind.holds_squares && std::ranges::min(values) < 0)
      throw running_error("slot '{}' was given a negative square", kind.name);
    std::ranges::copy(values, to + place.in_chunk);
  }
}

}  // namespace paceline

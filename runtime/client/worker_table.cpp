#include "runtime/client/worker_table.hpp"

#include <algorithm>

#include "runtime/client/gossip_route.hpp"
#include "runtime/client/gpu_copy.hpp"
#include "runtime/client/worker_role.hpp"
#include "runtime/partition/worker_codec.hpp"

namespace paceline {
namespace {

std::uint32_t owners_of(const TableSpec& spec, const WorkerRole& role) {
  if (!spec.plan.consistency.on_ring) return static_cast<std::uint32_t>(role.shards().size());
  return is_replicated(spec) ? 1 : static_cast<std::uint32_t>(role.view().members.size());
}

}  // namespace

WorkerTable::WorkerTable(WorkerRole& role, std::size_t index, TableSpec spec, std::vector<std::uint32_t> declared,
                         GpuAccess gpu)
    : DeclaredTable(role, index, std::move(spec)),
      declared_(std::move(declared)),
      layout_(spec_, 1),
      weights_(Arena::allocate(layout_.bytes, Sharing::write)),
      gradients_(Arena::allocate(layout_.bytes, Sharing::read)),
      codec_(is_compressed(spec_.plan) ? std::make_unique<WorkerCodec>(spec_, layout_.bytes) : nullptr),
      marks_(spec_.tensors.size()),
      gpu_(gpu.device ? std::make_unique<GpuCopy>(*this, std::move(gpu), weights_, gradients_) : nullptr) {
  if (codec_) partition_ = own(codec_->residual(), 0, fmt::format("{}{}", residual_slot, role.options().rank));
}

std::shared_ptr<DensePartition> WorkerTable::own(const std::shared_ptr<Arena>& arena, std::uint32_t owner,
                                                 const std::string& slot) {
  const Layout part = layout_.part_of(owner);
  const auto store = std::make_shared<WeightsInPlace>(arena, part.chunks);
  const auto partition = std::make_shared<DensePartition>(spec_, part, store, slot);
  if (!slot.empty()) return partition;
  if (arena == weights_) ring_stores_.push_back(store);
  partition->set_members(role_.view().workers, role_.view().members);
  return partition;
}

std::vector<std::shared_ptr<Partition>> WorkerTable::partitions() const {
  std::vector<std::shared_ptr<Partition>> copies{partition_, backup_};
  std::erase(copies, nullptr);
  return copies;
}

WorkerTable::~WorkerTable() = default;

awaitable<void> WorkerTable::allocate() {
  if (gpu_) co_await gpu_->allocate();
}

// The tensors lie where they did: only the chunks depend on the owners.
awaitable<void> WorkerTable::open() {
  layout_.chunks = Layout(spec_, owners_of(spec_, role_)).chunks;
  ready_at_.resize(layout_.chunks.size());
  arrange_chunks();
  co_await allocate();
  if (gpu_) co_await gpu_->open();
  if (on_ring()) {
    ring_.clear();
    for (const Rank rank : role_.view().members) ring_.push_back({RoleKind::worker, rank.value});
  }
  if (gossips()) {
    const auto replica = Arena::allocate(layout_.bytes, Sharing::none);
    partition_ = own(replica, 0, "");
    auto route = std::make_unique<GossipRoute>(*this, replica);
    gossip_route_ = route.get();
    route_ = std::move(route);
  } else if (on_ring()) {
    const auto place = role_.group().place();
    const auto members = static_cast<std::uint32_t>(ring_.size());
    partition_ = own(weights_, suits_butterfly(spec_) ? 0 : place, "");
    if (has_ring_backups(spec_, members)) backup_ = own(weights_, (place + members - 1) % members, "");
    route_ = suits_butterfly(spec_) ? make_butterfly_route(*this) : make_ring_route(*this);
  } else {
    route_ = make_shard_route(*this);
  }
  co_await route_->open();
  if (gpu_) gpu_->log_paths();
}

awaitable<std::shared_ptr<Arena>> WorkerTable::copy_weights() {
  const auto copy = Arena::allocate(layout_.bytes, Sharing::none);
  co_await role_.offload([&] { std::ranges::copy(all_weights(), copy->floats()); });
  co_return copy;
}

// A lost peer that was only frozen may yet write to the memory that it mapped.
awaitable<void> WorkerTable::close(std::shared_ptr<Arena> weights) {
  route_.reset();
  gossip_route_ = nullptr;
  backup_.reset();
  if (partition_ && !codec_) std::exchange(partition_, nullptr)->preserve_all();
  for (const auto& store : std::exchange(ring_stores_, {})) store->move_to(weights);
  if (gpu_) co_await gpu_->close();
  weights_->renew();
  if (codec_) codec_->landing().renew();
  if (weights)
    co_await role_.offload([&] { std::copy_n(weights->floats(), all_weights().size(), weights_->floats()); });
}

// At the end of an operation, when neither the program nor a link uses the weights.
awaitable<void> WorkerTable::reopen() {
  const auto landed = *route_->must_reopen();
  const auto weights = co_await copy_weights();
  std::vector<std::uint32_t> chunks;
  for (const auto& [arena, own] : landed) {
    for (const auto chunk : own) std::ranges::copy(chunk_of(*arena, chunk).view(), chunk_of(*weights, chunk).data);
    chunks.insert(chunks.end(), own.begin(), own.end());
    arena->renew();  // The link keeps it, but not its pages.
  }
  co_await close(weights);
  co_await open();
  if (gpu_) co_await gpu_->upload(chunks);
  co_await role_.flush_shards();
}

void WorkerTable::take_plan(const Replan& replan) {
  if (std::exchange(planned_in_, replan.since) == replan.since) return;
  if (codec_ && !has_same_rule(spec_.plan, replan.plan)) partition_->reset();  // A push now means another thing.
  spec_.plan = replan.plan;
  plan_is_new_ = true;
}

awaitable<void> WorkerTable::show_weights() {
  if (gpu_) co_await gpu_->refresh();
}

std::span<float> WorkerTable::users_weights(std::uint32_t place) const {
  return part(gpu_ ? gpu_->weights() : *weights_, place);
}

std::span<float> WorkerTable::users_gradient(std::uint32_t place) const {
  return part(gpu_ ? gpu_->gradients() : *gradients_, place);
}

std::span<float> WorkerTable::weights_on_host(std::uint32_t place) const {
  if (gpu_ && !gpu_->is_read_on_host(place)) {
    throw input_error("tensor '{}' lies on a GPU; declare it with is_read_on_host", spec_.tensors[place].name);
  }
  return part(*weights_, place);
}

void WorkerTable::set_push_order(std::span<const std::size_t> tensors) {
  require_idle();
  std::vector<std::uint32_t> places;
  for (const auto tensor : tensors) places.push_back(place_of(tensor));
  push_order_ = std::move(places);
  ordered_in_ = role_.view().epoch;
  arrange_chunks();
}

void WorkerTable::arrange_chunks() {
  if (ordered_in_ != role_.view().epoch || on_ring()) push_order_.clear();
  order_.arrange(layout_, push_order_);
}

std::string WorkerTable::gpu_path() const { return gpu_ ? gpu_->paths() : ""; }

bool WorkerTable::waits_for_gpu() const { return gpu_ && !gpu_->is_idle(); }

void WorkerTable::on_message(Peer& peer, const Header& header, Lease lease) {
  if (on_ring() && !gossips() && role_.neighbours().is_broken()) return;
  if (!route_) throw out_of_turn();
  route_->on_message(peer, header, std::move(lease));
}

void WorkerTable::on_ring_broken() {
  if (route_) route_->abandon();
}

void WorkerTable::on_shard_lost(std::uint32_t owner, bool may_still_write) {
  if (route_) route_->on_shard_lost(owner, may_still_write);
}

void WorkerTable::on_shard_linked(std::uint32_t owner) {
  if (!route_ || on_ring()) return;
  gpu_ ? role_.spawn(link_through_host(owner)) : route_->on_shard_linked(owner);
}

awaitable<void> WorkerTable::link_through_host(std::uint32_t owner) {
  co_await gpu_->stage(owner);
  if (route_ && !role_.ending() && owner < role_.shards().size()) route_->on_shard_linked(owner);
}

bool WorkerTable::is_cut_short() const {
  return on_ring() && !gossips() && role_.neighbours().is_broken() && request_.operation != Operation::pull;
}

void WorkerTable::add_to(CopyStatus& status) const {
  if (!on_ring() || gossips()) return (void)(status.samples += samples_);
  status.clock = status.clock + clock_.value;
  status.chunks += chunks_done_;
  if (route_ && route_->writer()) status.writer = route_->writer();
}

Activity WorkerTable::activity() const {
  if (!busy_ || (fragment_ && !finishing_)) return Activity::between_steps;  // A fragment holds no program to a pace.
  return finishing_ ? Activity::waiting : Activity::computing;
}

std::uint32_t WorkerTable::place_of(std::size_t tensor) const {
  if (tensor >= declared_.size()) {
    throw input_error("table '{}' has {} tensors, so there is no tensor {}", spec_.name, declared_.size(), tensor);
  }
  return declared_[tensor];
}

std::span<float> WorkerTable::part(Arena& arena, std::uint32_t place) const {
  return {arena.floats() + layout_.tensor_offsets[place], spec_.tensors[place].count()};
}

LocalSpan WorkerTable::chunk_of(Arena& arena, std::size_t chunk) const {
  return arena.span().subspan(layout_.chunks[chunk].offset_bytes(), layout_.chunks[chunk].bytes());
}

LocalSpan WorkerTable::chunk_gradient(std::size_t chunk) const {
  return chunk_of(gpu_ && gpu_->is_direct(chunk) ? gpu_->gradients() : *gradients_, chunk);
}

Arena& WorkerTable::host_landing() const { return codec_ ? codec_->landing() : *weights_; }

void WorkerTable::expose_weights(Peer& shard, std::uint32_t owner) {
  expose(shard, gpu_ && !codec_ ? gpu_->reach(shard, owner) : host_landing());
}

void WorkerTable::expose(Peer& peer, Arena& arena) {
  peer.send(Attach{static_cast<std::uint32_t>(index_), peer.link().expose(arena.span().subspan(0, layout_.bytes))});
}

void WorkerTable::prepare_to_send(Peer& peer) {
  peer.link().prepare(*weights_);
  peer.link().prepare(*gradients_);
  if (codec_) peer.link().prepare(codec_->outgoing());
}

}  // namespace paceline

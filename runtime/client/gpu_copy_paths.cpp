// How a table on a GPU finds its path to each link: GPUDirect if that works and passes its trial, or else staging.

#include <cstdlib>

#include "runtime/client/gpu_copy.hpp"
#include "runtime/client/worker_role.hpp"

namespace paceline {
namespace {

// Returns why it failed, or nothing.
std::string refusal_of(const auto& action) {
  try {
    action();
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

// Empty if it is not.
std::string why_switched_off() {
  const char* variable = std::getenv("PACELINE_GPU_DIRECT");
  const std::string_view value = variable != nullptr ? variable : "";
  if (value.empty() || value == "1") return "";
  if (value != "0") throw input_error("PACELINE_GPU_DIRECT is '{}', but must be 0 or 1", value);
  return "PACELINE_GPU_DIRECT is 0";
}

}  // namespace

awaitable<void> GpuCopy::open() {
  paths_.clear();
  direct_.assign(chunks_.size(), false);
  arrivals_.reserve(chunks_.size());
  arrivals_taken_.reserve(chunks_.size());
  if (table_.on_ring())
    paths_[DevicePath::staging] = table_.gossips() ? "gossip mixes on the host" : "a ring sums on the host";
  if (table_.codec() != nullptr) paths_[DevicePath::staging] = "a codec runs on the host";
  const auto switched_off = why_switched_off();
  const auto is_rdma = [](const Peer* shard) {
    return shard != nullptr && shard->link().info().transport == Transport::rdma;
  };
  const auto& shards = table_.role().shards();
  const bool for_rdma = paths_.empty() && std::ranges::any_of(shards, is_rdma);
  if (for_rdma && !switched_off.empty()) why_no_rdma_ = switched_off;
  const std::function<void()> prepare = [this, for_rdma] {
    for (Twins* twins : {&weights_, &gradients_}) {
      if (!twins->pin) pin(*twins);
      if (for_rdma) open_to_rdma(*twins);
    }
  };
  co_await run(prepare);
  // NOLINTNEXTLINE(modernize-loop-convert): a failover may change the links meanwhile.
  for (std::size_t owner = 0; for_rdma && owner < shards.size(); ++owner) {
    if (!is_rdma(shards[owner]) || reach(shards[owner]->link()).path == DevicePath::staging) continue;
    const std::string port = shards[owner]->link().info().rdma_port;
    if (!trials_.contains(port)) co_await try_gpu_direct(port);
  }
}

// The trial's memory is made as the table's is, so that the card takes the same path to it.
awaitable<void> GpuCopy::try_gpu_direct(std::string port) {
  auto* trial = &trials_[port];
  const std::function<void()> fill = [this, trial] {
    Twins source{Arena::allocate(GpuDirectTrial::bytes, Sharing::read)};
    Twins target{Arena::allocate(GpuDirectTrial::bytes, Sharing::write)};
    for (Twins* twins : {&source, &target}) {
      allocate(*twins, GpuDirectTrial::bytes);
      open_to_rdma(*twins);
    }
    *trial = std::make_unique<GpuDirectTrial>(source.gpu, target.gpu);
    (*trial)->fill(*inward_stream_);
  };
  co_await run(fill);
  WorkerRole& role = table_.role();
  role.spawn((*trial)->transfer(role, port));  // Its links must be closed even if this wait is cancelled.
  const std::function<bool()> has_transferred = [trial] { return (*trial)->has_transferred(); };
  co_await role.wait_for(has_transferred, "a trial of GPUDirect");
  const std::function<void()> verify = [this, trial] {
    const auto why = refusal_of([&] { (*trial)->verify(*gpu_.device, *inward_stream_); });
    if (!why.empty()) why_no_rdma_ = fmt::format("GPUDirect failed its trial transfer: {}", why);
  };
  co_await run(verify);
  if (!why_no_rdma_.empty()) role.log(Severity::warning, fmt::format("{}: {}", role.name(), why_no_rdma_));
}

// Without it, copies are only slower.
void GpuCopy::pin(Twins& twins) {
  const auto why = refusal_of([&] { twins.pin = gpu_.device->pin(twins.host->span().view()); });
  if (!why.empty()) why_not_pinned_ = why;
}

void GpuCopy::open_to_rdma(Twins& twins) {
  const auto pages = twins.gpu->span().view();
  if (why_no_rdma_.empty()) why_no_rdma_ = refusal_of([&] { gpu_.device->open_to_rdma(pages); });
  if (!why_no_rdma_.empty() || !why_no_dma_buf_.empty() || twins.gpu->file()) return;
  why_no_dma_buf_ = refusal_of([&] { twins.gpu->take_dma_buf(File(gpu_.device->export_dma_buf(pages))); });
}

Reach GpuCopy::reach(Link& link) {
  if (!why_no_rdma_.empty()) return {DevicePath::staging, why_no_rdma_};
  Reach worst{DevicePath::dma_buf};
  for (Arena* arena : {weights_.gpu.get(), gradients_.gpu.get()}) {
    const Reach reach = link.reach(*arena);
    if (reach.path > worst.path) worst = reach;
  }
  // A link says why it has no dma-buf only when it first registers the memory.
  if (worst.path == DevicePath::peermem) worst.why = why_peermem_ = worst.why.empty() ? why_peermem_ : worst.why;
  return worst;
}

Arena& GpuCopy::reach(Peer& shard, std::uint32_t owner) {
  Reach worst = reach(shard.link());
  if (worst.path != DevicePath::staging && !trials_.contains(shard.link().info().rdma_port))
    worst = {DevicePath::staging, "this link's port has had no trial"};
  if (!why_no_dma_buf_.empty() && shard.link().info().transport == Transport::rdma) {
    worst.why = fmt::format("dma-buf: {}{}{}", why_no_dma_buf_, worst.why.empty() ? "" : "; ", worst.why);
  }
  paths_.emplace(worst.path, worst.why);
  if (worst.path == DevicePath::staging) return *weights_.host;
  // A small payload travels within a message, which the host writes and reads.
  for (std::size_t chunk = 0; chunk < chunks_.size(); ++chunk) {
    if (chunks_[chunk].owner == owner) direct_[chunk] = chunks_[chunk].bytes() > small_payload_bytes;
  }
  return *weights_.gpu;
}

void GpuCopy::log_paths() {
  if (std::exchange(logged_paths_, paths_) == paths_) return;
  const WorkerRole& role = table_.role();
  for (const auto& [path, why] : paths_) {
    role.log(Severity::info,
             fmt::format("{} moves table '{}' to and from its GPU by {}{}", role.name(), table_.spec().name,
                         to_string(path), why.empty() ? "" : fmt::format(" ({})", why)));
  }
  if (why_not_pinned_.empty()) return;
  role.log(Severity::warning, fmt::format("{}: {}, so staging is slower", role.name(), why_not_pinned_));
}

std::string GpuCopy::paths() const {
  std::string names;
  for (const auto& entry : paths_) names += fmt::format("{}{}", names.empty() ? "" : "+", to_string(entry.first));
  return names;
}

}  // namespace paceline

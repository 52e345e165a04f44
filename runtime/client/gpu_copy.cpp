#include "runtime/client/gpu_copy.hpp"

#include <algorithm>
#include <cstdlib>

#include <paceline/run_on.hpp>

#include "runtime/client/worker_role.hpp"

namespace paceline {
namespace {

// What is downloaded at a time. It repays the wait for it, and the next is downloaded while a link sends it.
constexpr std::size_t download_bytes = std::size_t{1} << 20;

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

awaitable<GpuAccess> open_gpu(Gpu gpu) {
  boost::asio::thread_pool opener(1);
  GpuAccess access;
  co_await run_on(opener, [&] {
    access.device = gpus().open(gpu.index);
    access.stream = access.device->borrow_stream(gpu.stream);
  });
  co_return access;
}

GpuCopy::GpuCopy(WorkerTable& table, GpuAccess gpu, std::shared_ptr<Arena> weights, std::shared_ptr<Arena> gradients)
    : table_(table),
      chunks_(table.layout().chunks),
      gpu_(std::move(gpu)),
      weights_{std::move(weights)},
      gradients_{std::move(gradients)},
      outward_(table.role()),
      inward_(table.role()) {}

awaitable<void> GpuCopy::await_idle() {
  WorkerRole& role = table_.role();
  return role.until([this] { return is_idle(); }, role.backstop(),
                    [&role] { return fmt::format("the GPU of {} hangs; look at it with nvidia-smi", role.name()); });
}

awaitable<void> GpuCopy::run(std::function<void()> task) {
  co_await await_idle();
  inward_.start(std::move(task), [this] { take_arrivals(); });
  co_await await_idle();
}

awaitable<void> GpuCopy::allocate() {
  return run([this] {
    if (closing_) return;
    allocate(weights_, table_.layout().bytes);
    allocate(gradients_, table_.layout().bytes);
    outward_stream_ = gpu_.device->make_stream();
    inward_stream_ = gpu_.device->make_stream();
    while (events_.size() < table_.spec().tensors.size()) events_.push_back(gpu_.device->make_event());
    closing_ = gpu_.device->make_event();
  });
}

awaitable<void> GpuCopy::open() {
  paths_.clear();
  direct_.assign(chunks_.size(), false);
  arrivals_.reserve(chunks_.size());
  arrivals_taken_.reserve(chunks_.size());
  if (table_.on_ring()) paths_[DevicePath::staging] = "a ring sums on the host";
  if (table_.codec() != nullptr) paths_[DevicePath::staging] = "a codec runs on the host";
  const auto switched_off = why_switched_off();
  const auto rdma_link = [this]() -> Link* {
    for (Peer* shard : table_.role().shards()) {
      if (shard != nullptr && shard->link().info().transport == Transport::rdma) return &shard->link();
    }
    return nullptr;
  };
  const bool for_rdma = paths_.empty() && rdma_link() != nullptr;
  if (for_rdma && !switched_off.empty()) why_no_rdma_ = switched_off;
  const std::function<void()> prepare = [this, for_rdma] {
    for (Twins* twins : {&weights_, &gradients_}) {
      if (!twins->pin) pin(*twins);
      if (for_rdma) open_to_rdma(*twins);
    }
  };
  co_await run(prepare);
  Link* link = for_rdma && !trial_ ? rdma_link() : nullptr;
  if (link != nullptr && reach(*link).path != DevicePath::staging) co_await try_gpu_direct(link->info().local_host);
}

// The trial's memory is made as the table's is, so that the card takes the same path to it.
awaitable<void> GpuCopy::try_gpu_direct(std::string host) {
  const std::function<void()> fill = [this] {
    Twins source{Arena::allocate(GpuDirectTrial::bytes, Sharing::read)};
    Twins target{Arena::allocate(GpuDirectTrial::bytes, Sharing::write)};
    for (Twins* twins : {&source, &target}) {
      allocate(*twins, GpuDirectTrial::bytes);
      open_to_rdma(*twins);
    }
    trial_ = std::make_unique<GpuDirectTrial>(source.gpu, target.gpu);
    trial_->fill(*inward_stream_);
  };
  co_await run(fill);
  WorkerRole& role = table_.role();
  role.spawn(trial_->transfer(role, std::move(host)));  // Its links must be closed even if this wait is cancelled.
  const std::function<bool()> has_transferred = [this] { return trial_->has_transferred(); };
  co_await role.wait_for(has_transferred, "a trial of GPUDirect");
  const std::function<void()> verify = [this] {
    const auto why = refusal_of([&] { trial_->verify(*gpu_.device, *inward_stream_); });
    if (!why.empty()) why_no_rdma_ = fmt::format("GPUDirect failed its trial transfer: {}", why);
  };
  co_await run(verify);
  if (!why_no_rdma_.empty()) role.log(Severity::warning, fmt::format("{}: {}", role.name(), why_no_rdma_));
}

awaitable<void> GpuCopy::close() {
  return run([this] { weights_.pin.reset(); });
}

// Without it, copies are only slower.
void GpuCopy::pin(Twins& twins) {
  const auto why = refusal_of([&] { twins.pin = gpu_.device->pin(twins.host->span().view()); });
  if (!why.empty()) why_not_pinned_ = why;
}

// In whole pages that hold nothing else, since a card's key opens whole pages.
void GpuCopy::allocate(Twins& twins, std::size_t bytes) const {
  bytes = round_up(std::max<std::size_t>(bytes, 1), gpu_page_bytes);
  const auto all = gpu_.device->allocate<std::byte>(bytes + gpu_page_bytes);
  const auto address = reinterpret_cast<std::uintptr_t>(all.data());
  const auto pages = all.span().subspan(round_up(address, gpu_page_bytes) - address, bytes);
  twins.gpu = Arena::on_device(all.memory, pages, twins.host);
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
  if (worst.path != DevicePath::staging && !trial_) worst = {DevicePath::staging, "this link has had no trial"};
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

awaitable<void> GpuCopy::stage(std::uint32_t owner) {
  co_await await_idle();
  std::vector<std::pair<std::uint32_t, bool>> staged;  // Each chunk, and whether it has been released.
  for (std::uint32_t turn = 0; turn < direct_.size(); ++turn) {
    const auto chunk = table_.order_[turn];
    if (chunks_[chunk].owner != owner || !direct_[chunk]) continue;
    direct_[chunk] = false;
    staged.emplace_back(chunk, turn < released_);
  }
  const std::function<void()> download = [this, staged] {
    for (const auto& [chunk, is_released] : staged) {
      copy_chunk(*inward_stream_, *weights_.host, *weights_.gpu, chunk);
      if (is_released) copy_chunk(*inward_stream_, *gradients_.host, *gradients_.gpu, chunk);
    }
    finish_inward_copies();
  };
  co_await run(download);
}

awaitable<void> GpuCopy::upload(std::vector<std::uint32_t> chunks) {
  return run([this, chunks = std::move(chunks)] {
    for (const auto chunk : chunks) copy_chunk(*inward_stream_, *weights_.gpu, *weights_.host, chunk);
    finish_inward_copies();
  });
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

void GpuCopy::begin() {
  released_ = 0;
  host_is_newer_ |= table_.request().operation == Operation::fetch;
}

void GpuCopy::mark(std::uint32_t place) { gpu_.stream->record(*events_[place]); }

void GpuCopy::mark_the_rest() {
  std::uint32_t place = 0;
  while (place < events_.size() && table_.is_marked(place)) ++place;
  if (place < events_.size()) gpu_.stream->record(*closing_);
}

std::uint32_t GpuCopy::release(std::uint32_t marked) {
  if (released_ < marked && !outward_.is_busy()) {
    const bool sends = pushes(table_.request().operation) && table_.request().samples > 0;
    outward_.start([this, first = released_, marked, sends] { brought_out_ = bring_out(first, marked, sends); },
                   [this] {
                     released_ = brought_out_;
                     table_.send_ready();
                   });
  }
  return released_;
}

Event& GpuCopy::event_of(const Segment& segment) const {
  return table_.is_marked(segment.tensor) ? *events_[segment.tensor] : *closing_;
}

// Even a request with no payload waits, since its answer overwrites weights that the GPU may still be reading.
std::uint32_t GpuCopy::bring_out(std::uint32_t first, std::uint32_t end, bool sends) {
  const auto has_fired = [this](const Segment& segment) { return event_of(segment).has_fired(); };
  std::size_t bytes = 0;
  auto turn = first;
  for (; turn < end && bytes < download_bytes; ++turn) {
    const auto chunk = table_.order_[turn];
    // What is ready must not wait for a later layer.
    if (turn > first && !std::ranges::all_of(chunks_[chunk].segments, has_fired)) break;
    for (const Segment& segment : chunks_[chunk].segments) event_of(segment).wait("a layer's backward pass");
    if (!sends || direct_[chunk]) continue;
    copy_chunk(*outward_stream_, *gradients_.host, *gradients_.gpu, chunk);
    bytes += chunks_[chunk].bytes();
  }
  if (bytes > 0) outward_stream_->wait("the download of a gradient");
  return turn;
}

void GpuCopy::on_arrival(std::uint32_t chunk) {
  if (table_.request().operation == Operation::fetch && !direct_[chunk]) return;
  arrivals_.push_back(chunk);
  take_arrivals();
}

void GpuCopy::take_arrivals() {
  if (arrivals_.empty() || inward_.is_busy()) return;
  arrivals_taken_.clear();
  arrivals_taken_.swap(arrivals_);
  inward_.start([this, fetches = table_.request().operation == Operation::fetch] { bring_in(fetches); },
                [this] { take_arrivals(); });
}

// A step's result is read on the GPU, and a fetch's on the host.
void GpuCopy::bring_in(bool fetches) {
  // The card's word that a write is done comes to the host by another way than the bytes go to the GPU.
  if (std::ranges::any_of(arrivals_taken_, [this](auto chunk) { return is_direct(chunk); })) {
    gpu_.device->wait_for_rdma_writes("the writes of an RDMA card");
  }
  for (const auto chunk : arrivals_taken_) {
    const auto is_wanted = [this](const Segment& segment) { return is_read_on_host(segment.tensor); };
    if (fetches || (direct_[chunk] && std::ranges::any_of(chunks_[chunk].segments, is_wanted))) {
      copy_chunk(*inward_stream_, *weights_.host, *weights_.gpu, chunk);
    }
    if (!direct_[chunk]) copy_chunk(*inward_stream_, *weights_.gpu, *weights_.host, chunk);
  }
  finish_inward_copies();
}

awaitable<void> GpuCopy::refresh() {
  if (!std::exchange(host_is_newer_, false) && !table_.on_ring()) co_return;
  std::function<void()> upload = [this] {
    const auto from = weights_.host->span().view();
    inward_stream_->copy(weights_.gpu->span().view().first(from.size()), from);
    finish_inward_copies();
  };
  co_await run(std::move(upload));
}

void GpuCopy::copy_chunk(Stream& stream, Arena& to, Arena& from, std::size_t chunk) const {
  stream.copy(table_.chunk_of(to, chunk).view(), table_.chunk_of(from, chunk).view());
}

void GpuCopy::finish_inward_copies() { inward_stream_->wait("a copy of the weights"); }

}  // namespace paceline

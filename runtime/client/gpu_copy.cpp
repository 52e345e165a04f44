#include "runtime/client/gpu_copy.hpp"

#include <algorithm>

#include <paceline/run_on.hpp>

#include "runtime/client/worker_role.hpp"

namespace paceline {
namespace {

// What is downloaded at a time. It repays the wait for it, and the next is downloaded while a link sends it.
constexpr std::size_t download_bytes = std::size_t{1} << 20;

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

awaitable<void> GpuCopy::close() {
  return run([this] { weights_.pin.reset(); });
}

// In whole pages that hold nothing else, since a card's key opens whole pages.
void GpuCopy::allocate(Twins& twins, std::size_t bytes) const {
  bytes = round_up(std::max<std::size_t>(bytes, 1), gpu_page_bytes);
  const auto all = gpu_.device->allocate<std::byte>(bytes + gpu_page_bytes);
  const auto address = reinterpret_cast<std::uintptr_t>(all.data());
  const auto pages = all.span().subspan(round_up(address, gpu_page_bytes) - address, bytes);
  twins.gpu = Arena::on_device(all.memory, pages, twins.host);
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
    if (!sends || direct_[chunk] || !table_.covers(chunk)) continue;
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

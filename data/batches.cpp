#include "data/batches.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <utility>

#include "base/errors.hpp"
#include "base/scramble.hpp"

namespace paceline::data {
namespace {

using Time = std::chrono::steady_clock;

constexpr std::size_t max_ring_batches = 16;
constexpr std::size_t ring_bytes = std::size_t{16} << 20;
// Copying is far quicker, so a batch that takes longer for each sample came from disk.
constexpr std::chrono::microseconds disk_time{3};

void copy_changed(const Values& values, Augmentation augmentation, std::uint64_t draw, const std::byte* from,
                  std::byte* to) {
  const auto [height, width, channels] = values.shape;
  const auto pixel_bytes = values.row_bytes() / (height * width);
  const auto choices = 2 * augmentation.crop + 1;
  const bool flips = augmentation.flip && draw >> 63 != 0;
  for (std::size_t y = 0; y < height; ++y) {
    for (std::size_t x = 0; x < width; ++x, to += pixel_bytes) {
      // Before the edge, these wrap round to far beyond it.
      const auto from_y = y + draw % choices - augmentation.crop;
      const auto from_x = (flips ? width - 1 - x : x) + draw / choices % choices - augmentation.crop;
      const bool inside = from_y < height && from_x < width;
      for (std::size_t at = 0; at < pixel_bytes; ++at) {
        to[at] = inside ? from[(from_y * width + from_x) * pixel_bytes + at] : std::byte{0};
      }
    }
  }
}

// Of remote samples, with one request.
std::vector<std::byte> download(const Samples& from, std::span<const std::uint32_t> samples) {
  std::vector<std::byte> values(samples.size() * from.values.row_bytes());
  from.values.remote->read(from.subset(samples).rows, values);
  return values;
}

// `downloaded` is null unless they are remote.
void copy_samples(const Samples& from, const std::byte* downloaded, const Draw& draw, Augmentation augmentation,
                  std::span<std::byte> values) {
  const auto bytes = from.values.row_bytes();
  check(draw.samples.size() * bytes <= values.size(), "the samples fit the batch");
  for (std::size_t row = 0; row < draw.samples.size(); ++row) {
    const std::byte* sample = downloaded != nullptr ? downloaded + row * bytes : from.row(draw.samples[row]);
    if (augmentation.crop > 0 || augmentation.flip) {
      copy_changed(from.values, augmentation, scrambled(draw.seed + row), sample, &values[row * bytes]);
    } else {
      std::memcpy(&values[row * bytes], sample, bytes);
    }
  }
}

}  // namespace

void gather(const Samples& from, const Draw& draw, Augmentation augmentation, std::span<std::byte> values) {
  copy_samples(from, from.values.remote ? download(from, draw.samples).data() : nullptr, draw, augmentation, values);
}

BatchQueue::BatchQueue(const Samples& from, std::unique_ptr<Sampler> sampler, std::size_t batch,
                       Augmentation augmentation)
    : from_(from), sampler_(std::move(sampler)), augmentation_(augmentation) {
  const auto batch_bytes = batch * from.values.row_bytes();
  ring_.resize(std::clamp<std::size_t>(ring_bytes / batch_bytes, 2, max_ring_batches));
  for (Batch& each : ring_) each = {sampler_->next(batch), std::vector<std::byte>(batch_bytes)};
  thread_ = std::thread(&BatchQueue::work, this);
}

BatchQueue::~BatchQueue() {
  {
    const std::lock_guard lock(mutex_);
    stops_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

const Batch& BatchQueue::front() {
  std::unique_lock lock(mutex_);
  if (gathered_ == popped_) {
    const auto start = Time::now();
    changed_.wait(lock, [this] { return gathered_ > popped_ || failure_; });
    if (gathered_ == popped_) std::rethrow_exception(failure_);
    wait_seconds_ += std::chrono::duration<double>(Time::now() - start).count();
  }
  return slot(popped_);
}

void BatchQueue::pop(std::span<const float> losses) {
  const auto& samples = front().draw.samples;
  sampler_->note(samples, losses);
  slot(popped_).draw = sampler_->next(samples.size());
  const std::lock_guard lock(mutex_);
  // Waking the thread costs as much as a batch, so it sleeps until half are gone.
  if (gathered_ - ++popped_ == ring_.size() / 2) changed_.notify_all();
}

double BatchQueue::take_wait_seconds() { return std::exchange(wait_seconds_, 0); }

void BatchQueue::gather_remote(std::uint64_t first, std::uint64_t end) {
  Part samples;
  for (auto at = first; at < end; ++at) std::ranges::copy(slot(at).draw.samples, std::back_inserter(samples));
  const auto values = download(from_, samples);
  for (std::size_t offset = 0; first < end; offset += slot(first++).values.size())
    copy_samples(from_, &values[offset], slot(first).draw, augmentation_, slot(first).values);
}

void BatchQueue::gather_local(Batch& batch) {
  const auto start = Time::now();
  if (reads_disk_) from_.fetch(batch.draw.samples);
  gather(from_, batch.draw, augmentation_, batch.values);
  reads_disk_ = Time::now() - start > disk_time * batch.draw.samples.size();
}

void BatchQueue::work() try {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return stops_ || gathered_ < popped_ + ring_.size(); });
    if (stops_) return;
    const auto first = gathered_;
    const auto end = from_.values.remote ? popped_ + ring_.size() : first + 1;
    lock.unlock();
    from_.values.remote ? gather_remote(first, end) : gather_local(slot(first));
    lock.lock();
    if (std::exchange(gathered_, end) == popped_) changed_.notify_all();
    // A request costs far more than a batch, so the next waits until it can be a large one.
    if (from_.values.remote) changed_.wait(lock, [this] { return stops_ || gathered_ - popped_ <= ring_.size() / 2; });
  }
} catch (const std::exception&) {
  const std::lock_guard lock(mutex_);
  failure_ = std::current_exception();
  changed_.notify_all();
}

}  // namespace paceline::data

#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "data/sampler.hpp"

namespace paceline::data {

/// Random changes to training images.
struct Augmentation {
  std::size_t crop = 0;  ///< An image moves by up to so many pixels each way, and zeros fill the gap.
  bool flip = false;     ///< Half are mirrored left to right.
};

/// Copies the samples' values to the start of `values`.
void gather(const Samples& from, const Draw& draw, Augmentation augmentation, std::span<std::byte> values);

struct Batch {
  Draw draw;
  std::vector<std::byte> values;
};

/// Gathers batches ahead of need, on a thread of its own. They are drawn on the caller's, a fixed number ahead, so
/// timing changes nothing. It borrows `from`.
class BatchQueue {
 public:
  BatchQueue(const Samples& from, std::unique_ptr<Sampler> sampler, std::size_t batch, Augmentation augmentation);
  BatchQueue(const BatchQueue&) = delete;
  BatchQueue& operator=(const BatchQueue&) = delete;
  ~BatchQueue();

  /// Waits until it is gathered, or throws what kept it from that. Valid until pop().
  [[nodiscard]] const Batch& front();
  /// Takes the losses of the front batch's samples.
  void pop(std::span<const float> losses);
  /// What front() has waited since the last call.
  [[nodiscard]] double take_wait_seconds();

 private:
  [[nodiscard]] Batch& slot(std::uint64_t number) { return ring_[number % ring_.size()]; }
  void work();
  void gather_local(Batch& batch);
  void gather_remote(std::uint64_t first, std::uint64_t end);

  const Samples& from_;
  std::unique_ptr<Sampler> sampler_;
  Augmentation augmentation_;
  std::vector<Batch> ring_;
  double wait_seconds_ = 0;
  bool reads_disk_ = true;  // The thread's.

  std::mutex mutex_;
  std::condition_variable changed_;
  std::uint64_t popped_ = 0;
  std::uint64_t gathered_ = 0;
  bool stops_ = false;
  std::exception_ptr failure_;
  std::thread thread_;
};

}  // namespace paceline::data

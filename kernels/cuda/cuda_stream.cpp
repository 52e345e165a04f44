#include "kernels/cuda/cuda_stream.hpp"

#include "kernels/cuda/current_gpu.hpp"
#include "kernels/cuda/launch.hpp"
#include "kernels/cuda/status.hpp"

namespace paceline::cuda {
namespace {

class CudaEvent final : public Event {
 public:
  // A thread sleeps on it, since it may wait for a whole pass, and a worker may have few cores.
  explicit CudaEvent(int gpu) : gpu_(gpu) {
    const CurrentGpu current(gpu_);
    require(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming | cudaEventBlockingSync), "make an event");
  }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  ~CudaEvent() override {
    const CurrentGpu current(gpu_, std::nothrow);
    release(cudaEventDestroy(event_));
  }

  [[nodiscard]] static cudaEvent_t of(Event& event) { return static_cast<CudaEvent&>(event).event_; }

  bool has_fired() override {
    const CurrentGpu current(gpu_);
    const auto status = cudaEventQuery(event_);
    if (status != cudaErrorNotReady) require(status, "finish its work");
    return status == cudaSuccess;
  }

  void wait(const char* what) override {
    const CurrentGpu current(gpu_);
    require(cudaEventSynchronize(event_), "finish ", what);
  }

 private:
  int gpu_;
  cudaEvent_t event_ = nullptr;
};

class CudaStream final : public Stream {
 public:
  CudaStream(int gpu, cudaStream_t stream, bool owned) : gpu_(gpu), stream_(stream), owned_(owned) {}
  CudaStream(const CudaStream&) = delete;
  CudaStream& operator=(const CudaStream&) = delete;
  ~CudaStream() override {
    if (!owned_) return;
    const CurrentGpu current(gpu_, std::nothrow);
    release(cudaStreamDestroy(stream_));
  }

  void* handle() override { return stream_; }

  void copy(std::span<std::byte> to, std::span<const std::byte> from) override {
    check(to.size() == from.size(), "a copy's sides have one size");
    if (to.empty()) return;
    const CurrentGpu current(gpu_);
    require(cudaMemcpyAsync(to.data(), from.data(), to.size(), cudaMemcpyDefault, stream_), "start a copy");
  }

  void run(std::size_t count, const kernels::Kernel& kernel) override {
    const CurrentGpu current(gpu_);
    require(launch(stream_, count, kernel), "start a kernel");
  }

  void record(Event& event) override {
    const CurrentGpu current(gpu_);
    require(cudaEventRecord(CudaEvent::of(event), stream_), "record an event");
  }

  void follow(Event& event, const char* what) override {
    const CurrentGpu current(gpu_);
    require(cudaStreamWaitEvent(stream_, CudaEvent::of(event), cudaEventWaitDefault), "wait for ", what);
  }

  void wait(const char* what) override {
    const CurrentGpu current(gpu_);
    require(cudaStreamSynchronize(stream_), "finish ", what);
  }

 private:
  int gpu_;
  cudaStream_t stream_;
  bool owned_;
};

}  // namespace

std::unique_ptr<Event> make_event(int gpu) { return std::make_unique<CudaEvent>(gpu); }

// A blocking stream would wait for whatever a program gives to the default one.
std::unique_ptr<Stream> make_stream(int gpu) {
  const CurrentGpu current(gpu);
  cudaStream_t stream = nullptr;
  require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "make a stream");
  return std::make_unique<CudaStream>(gpu, stream, true);
}

std::unique_ptr<Stream> borrow_stream(int gpu, void* handle) {
  if (handle == cudaStreamPerThread) {
    throw input_error("cudaStreamPerThread is another stream on each thread; give the table one that you created");
  }
  return std::make_unique<CudaStream>(gpu, static_cast<cudaStream_t>(handle), false);
}

}  // namespace paceline::cuda

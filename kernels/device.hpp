#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "kernels/elements.hpp"

/// Where a model's arithmetic runs. Any thread may call any method, and all throw Error. A device reports a fault of
/// earlier work at a wait, so each wait is told `what` it is for, to name it in the error.
namespace paceline {

/// A mark in a stream. One that was never recorded has fired.
class Event {
 public:
  virtual ~Event() = default;

  [[nodiscard]] virtual bool has_fired() = 0;
  /// Blocks this thread.
  virtual void wait(const char* what) = 0;
};

/// Work is done in the order that it was given, but possibly later, and in no order with another stream's.
class Stream {
 public:
  virtual ~Stream() = default;

  /// What the device's own libraries know it by.
  [[nodiscard]] virtual void* handle() = 0;
  /// Either side may be the host's. Both must stay as they are until it is done.
  virtual void copy(std::span<std::byte> to, std::span<const std::byte> from) = 0;
  virtual void run(std::size_t count, const kernels::Kernel& kernel) = 0;
  /// `event` fires once the work given so far is done.
  virtual void record(Event& event) = 0;
  /// Work given from now on starts after `event`. It does not block.
  virtual void follow(Event& event, const char* what) = 0;
  /// Blocks this thread until the work given so far is done.
  virtual void wait(const char* what) = 0;
};

/// An array that frees itself. If it is a device's, the host reaches it only through Stream::copy.
template <class Value>
struct Array {
  std::shared_ptr<Value> memory;
  std::size_t count = 0;

  [[nodiscard]] Value* data() const { return memory.get(); }
  [[nodiscard]] std::span<Value> span() const { return {data(), count}; }
};

class Device {
 public:
  virtual ~Device() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;
  [[nodiscard]] virtual std::unique_ptr<Stream> make_stream() = 0;
  [[nodiscard]] virtual std::unique_ptr<Event> make_event() = 0;

  enum class Side : std::uint8_t {
    device,
    host,  ///< Pinned, so that a copy runs beside other work.
  };
  /// Zeroed, and aligned for any vector. Allocating and freeing may wait for the whole device, so no step does either.
  template <class Value>
  [[nodiscard]] Array<Value> allocate(std::size_t count, Side side = Side::device) {
    return {std::static_pointer_cast<Value>(allocate_bytes(count * sizeof(Value), side)), count};
  }

 private:
  [[nodiscard]] virtual std::shared_ptr<void> allocate_bytes(std::size_t bytes, Side side) = 0;
};

/// Its streams do their work at once, on the calling thread.
[[nodiscard]] std::unique_ptr<Device> cpu_device();

template <class To, class From>
void copy(Stream& stream, std::span<To> to, std::span<From> from) {
  stream.copy(std::as_writable_bytes(to), std::as_bytes(from));
}

}  // namespace paceline

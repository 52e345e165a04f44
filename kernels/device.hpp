#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string_view>

namespace paceline {

/// Memory of a device. The host reads and writes it only through Device::copy.
using DeviceMemory = std::shared_ptr<std::byte>;

/// Where a model's arithmetic runs, with one stream: work is done in the order it was given, but possibly later.
/// One thread only.
class Device {
 public:
  virtual ~Device() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;
  /// Zeroed, and aligned for any vector.
  [[nodiscard]] virtual DeviceMemory allocate(std::size_t bytes) = 0;
  /// Either side may be the host's. Both must stay as they are until synchronize() returns.
  virtual void copy(std::span<std::byte> to, std::span<const std::byte> from) = 0;
  /// An event: calls `reached`, on any thread, once the work given so far is done.
  virtual void then(std::function<void()> reached) = 0;
  virtual void synchronize() = 0;
};

[[nodiscard]] std::unique_ptr<Device> cpu_device();

}  // namespace paceline

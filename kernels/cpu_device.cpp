#include <algorithm>
#include <new>

#include "base/errors.hpp"
#include "kernels/device.hpp"

namespace paceline {
namespace {

constexpr std::align_val_t vector_alignment{64};

// The calling thread is the stream.
class CpuDevice final : public Device {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu"; }

  [[nodiscard]] DeviceMemory allocate(std::size_t bytes) override {
    auto* data = static_cast<std::byte*>(::operator new(bytes, vector_alignment));
    std::fill_n(data, bytes, std::byte{0});
    return {data, [](std::byte* memory) { ::operator delete(memory, vector_alignment); }};
  }

  void copy(std::span<std::byte> to, std::span<const std::byte> from) override {
    check(to.size() == from.size(), "a copy's sides have one size");
    std::ranges::copy(from, to.begin());
  }

  void then(std::function<void()> reached) override { reached(); }
  void synchronize() override {}
};

}  // namespace

std::unique_ptr<Device> cpu_device() { return std::make_unique<CpuDevice>(); }

}  // namespace paceline

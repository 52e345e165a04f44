#include <algorithm>
#include <new>

#include "base/errors.hpp"
#include "kernels/device.hpp"
#include "kernels/update.hpp"

namespace paceline {
namespace {

constexpr std::align_val_t vector_alignment{64};

class CpuEvent final : public Event {
  bool has_fired() override { return true; }
  void wait(const char* /*what*/) override {}
};

class CpuStream final : public Stream {
  void* handle() override { return nullptr; }

  void copy(std::span<std::byte> to, std::span<const std::byte> from) override {
    check(to.size() == from.size(), "a copy's sides have one size");
    std::ranges::copy(from, to.begin());
  }

  // An update has vector code, from the same rules.
  void run(std::size_t count, const kernels::Kernel& kernel) override {
    const auto run_one = [&](const auto& one) {
      if constexpr (requires { one.step; }) {
        const std::array terms{kernels::Term{one.gradient}};
        kernels::update(one.step, {terms, one.weights, one.weights, {one.first, one.second}, count});
      } else {
        kernels::run_on_host(count, kernel);
      }
    };
    std::visit(run_one, kernel);
  }

  void record(Event& /*event*/) override {}
  void follow(Event& /*event*/, const char* /*what*/) override {}
  void wait(const char* /*what*/) override {}
};

class CpuDevice final : public Device {
  [[nodiscard]] std::string_view name() const override { return "cpu"; }
  std::unique_ptr<Stream> make_stream() override { return std::make_unique<CpuStream>(); }
  std::unique_ptr<Event> make_event() override { return std::make_unique<CpuEvent>(); }

  std::shared_ptr<void> allocate_bytes(std::size_t bytes, Side /*side*/) override {
    auto* data = static_cast<std::byte*>(::operator new(bytes, vector_alignment));
    std::fill_n(data, bytes, std::byte{0});
    return {data, [](void* memory) { ::operator delete(memory, vector_alignment); }};
  }
};

}  // namespace

std::unique_ptr<Device> cpu_device() { return std::make_unique<CpuDevice>(); }

}  // namespace paceline

#pragma once

#include <array>
#include <cstddef>
#include <utility>

#include "base/errors.hpp"

namespace paceline {

/// Room for one pending Asio operation. Asio's own recycling keeps two blocks a thread, so a loop with many links
/// would otherwise allocate for every message.
struct HandlerMemory {
  alignas(std::max_align_t) std::array<std::byte, 256> bytes;
};

template <class T>
struct HandlerAllocator {
  using value_type = T;

  explicit HandlerAllocator(HandlerMemory& block) : memory(&block) {}
  template <class Other>
  HandlerAllocator(const HandlerAllocator<Other>& other) : memory(other.memory) {}  // NOLINT(*-explicit-*)

  T* allocate(std::size_t count) {
    check(count * sizeof(T) <= sizeof(HandlerMemory), "an operation fits its memory");
    return reinterpret_cast<T*>(memory->bytes.data());
  }
  void deallocate(T* /*pointer*/, std::size_t /*count*/) {}
  friend bool operator==(const HandlerAllocator&, const HandlerAllocator&) = default;

  HandlerMemory* memory;
};

/// A completion handler whose operation lives in `memory`. Asio frees the operation before it calls the handler.
template <class Function>
struct PlacedHandler {
  using allocator_type = HandlerAllocator<void>;

  [[nodiscard]] allocator_type get_allocator() const { return allocator_type(*memory); }
  template <class... Args>
  void operator()(Args&&... args) {
    function(std::forward<Args>(args)...);
  }

  HandlerMemory* memory;
  Function function;
};

template <class Function>
[[nodiscard]] PlacedHandler<Function> placed_in(HandlerMemory& memory, Function function) {
  return {&memory, std::move(function)};
}

}  // namespace paceline

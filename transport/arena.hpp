#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "transport/file.hpp"

namespace paceline {

class Arena;

/// Whether [offset, offset + bytes) lies within `size` bytes. Cannot overflow.
[[nodiscard]] constexpr bool fits(std::uint64_t offset, std::uint64_t bytes, std::uint64_t size) {
  return offset <= size && bytes <= size - offset;
}

[[nodiscard]] constexpr std::size_t round_up(std::size_t value, std::size_t unit) {
  return (value + unit - 1) / unit * unit;
}

/// Only a hint, which many systems decline. It saves most of the page faults of a first write.
void prefer_huge_pages(std::span<std::byte> memory);

/// Throws Error if arenas have no file, so that no other process can map them.
void require_shareable_memory();

/// Memory of this process. Only a payload of at most `small_payload_bytes` may lie outside an arena, or one that is
/// lent over TCP.
struct LocalSpan {
  std::byte* data = nullptr;
  std::size_t bytes = 0;
  Arena* arena = nullptr;

  [[nodiscard]] std::span<std::byte> view() const { return {data, bytes}; }
  [[nodiscard]] LocalSpan subspan(std::size_t offset, std::size_t size) const {
    check(fits(offset, size, bytes), "a part lies within its span");
    return {data + offset, size, arena};
  }
};

/// The most that a peer may be allowed to do with an arena.
enum class Sharing : std::uint8_t {
  none,   ///< Nothing: it can only be the source of a put, or of a lend that is not on shared memory.
  read,   ///< It can be lent too.
  write,  ///< It can be exposed too.
};

/// Zeroed, page-aligned memory that every transport can move without a copy.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  [[nodiscard]] static std::shared_ptr<Arena> allocate(std::size_t bytes, Sharing sharing);
  /// Maps the file of a peer's arena.
  [[nodiscard]] static std::shared_ptr<Arena> map(const File& file, Sharing sharing);

  /// The twin of `host` in a GPU's `pages`, which `owner` keeps. Only a link that Link::reach() says can reach it may
  /// be given it, and then only in payloads that are not small. A small put to it lands in `host` instead.
  [[nodiscard]] static std::shared_ptr<Arena> on_device(std::shared_ptr<void> owner, std::span<std::byte> pages,
                                                        std::shared_ptr<Arena> host);

  Arena(void* data, std::size_t bytes, Sharing sharing, File file);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  [[nodiscard]] LocalSpan span() { return {data_, bytes_, this}; }
  [[nodiscard]] float* floats() { return reinterpret_cast<float*>(data_); }
  [[nodiscard]] Sharing sharing() const { return sharing_; }
  /// What another process or a card maps to see this memory. Closed where there is none.
  [[nodiscard]] const File& file() const { return file_; }
  void take_dma_buf(File file) { file_ = std::move(file); }
  /// `part` of this arena, or the same part of its twin if the host cannot touch this one.
  [[nodiscard]] LocalSpan on_host(LocalSpan part) const {
    return host_ ? host_->span().subspan(static_cast<std::size_t>(part.data - data_), part.bytes) : part;
  }

  /// Puts fresh, zeroed memory at the same address, which no peer has mapped. No transfer may be using the arena, and
  /// what was exposed of it must be exposed again.
  void renew();
  [[nodiscard]] std::size_t renewals() const { return renewals_; }

  /// The arena's registration with `device`: empty until the first link on that device fills it in, so that all links
  /// share one. It ends before the memory does.
  [[nodiscard]] std::shared_ptr<void>& registration(const void* device);

 private:
  std::byte* data_;
  std::size_t bytes_;
  Sharing sharing_;
  File file_;
  std::size_t renewals_ = 0;
  std::shared_ptr<void> device_memory_;
  std::shared_ptr<Arena> host_;
  std::vector<std::pair<const void*, std::shared_ptr<void>>> registrations_;
};

}  // namespace paceline

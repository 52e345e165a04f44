#include "transport/arena.hpp"

#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>

namespace paceline {
namespace {

// mmap refuses a length of zero.
std::size_t mapped_bytes(std::size_t bytes) { return std::max<std::size_t>(bytes, 1); }

void* map_or_throw(std::size_t bytes, int protection, const File& file, void* place = nullptr) {
  const int flags = (file ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS) | (place != nullptr ? MAP_FIXED : 0);
  void* data = ::mmap(place, mapped_bytes(bytes), protection, flags, file.get(), 0);
  if (data == MAP_FAILED) throw running_error("cannot map {} bytes of memory: {}", bytes, errno_text());
  prefer_huge_pages({static_cast<std::byte*>(data), bytes});
  return data;
}

// The file has no name, so nothing is left behind however the process ends. There is none where a sandbox refuses
// such files, which only the transport shm needs.
File shareable_file([[maybe_unused]] std::size_t bytes) {
#if PACELINE_SHM
  const int descriptor = ::memfd_create("paceline", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (descriptor < 0 && errno != EMFILE && errno != ENFILE && errno != ENOMEM) return {};
  auto file = File::opened(descriptor, "create shared memory");
  if (::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0 ||
      ::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    throw running_error("cannot create {} bytes of shared memory: {}", bytes, errno_text());
  }
  return file;
#else
  return {};
#endif
}

}  // namespace

void prefer_huge_pages([[maybe_unused]] std::span<std::byte> memory) {
#ifndef PACELINE_POSIX_ONLY
  constexpr std::size_t huge_page_bytes = std::size_t{2} << 20;
  void* start = memory.data();
  auto bytes = memory.size();
  if (std::align(huge_page_bytes, huge_page_bytes, start, bytes) != nullptr) ::madvise(start, bytes, MADV_HUGEPAGE);
#endif
}

void require_shareable_memory() {
  if (shareable_file(0)) return;
  throw input_error("this process may not create shared memory (memfd_create: {}); use tcp", errno_text());
}

std::shared_ptr<Arena> Arena::allocate(std::size_t bytes, Sharing sharing) {
  File file = sharing == Sharing::none ? File() : shareable_file(bytes);
  void* data = map_or_throw(bytes, PROT_READ | PROT_WRITE, file);
#ifndef PACELINE_POSIX_ONLY
  // Before Linux 5.9, a write after a fork would move a private page away from under the RDMA card.
  if (sharing == Sharing::none) ::madvise(data, mapped_bytes(bytes), MADV_DONTFORK);
#endif
  return std::make_shared<Arena>(data, bytes, sharing, std::move(file));
}

std::shared_ptr<Arena> Arena::map(const File& file, Sharing sharing) {
#if PACELINE_SHM
  // A file that its owner could shrink would turn our reads into SIGBUS.
  const int seals = ::fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0) throw running_error("it shared memory that is not sealed");
#endif
  struct stat status{};
  if (::fstat(file.get(), &status) != 0) throw running_error("cannot size shared memory: {}", errno_text());
  const auto bytes = static_cast<std::size_t>(status.st_size);
  void* data = map_or_throw(bytes, sharing == Sharing::write ? PROT_READ | PROT_WRITE : PROT_READ, file);
  return std::make_shared<Arena>(data, bytes, sharing, File());
}

std::shared_ptr<Arena> Arena::on_device(std::shared_ptr<void> owner, std::span<std::byte> pages,
                                        std::shared_ptr<Arena> host) {
  auto arena = std::make_shared<Arena>(pages.data(), pages.size(), host->sharing(), File());
  arena->device_memory_ = std::move(owner);
  arena->host_ = std::move(host);
  return arena;
}

Arena::Arena(void* data, std::size_t bytes, Sharing sharing, File file)
    : data_(static_cast<std::byte*>(data)), bytes_(bytes), sharing_(sharing), file_(std::move(file)) {}

Arena::~Arena() {
  registrations_.clear();
  if (!device_memory_) ::munmap(data_, mapped_bytes(bytes_));
}

void Arena::renew() {
  ++renewals_;
  registrations_.clear();
#ifndef PACELINE_POSIX_ONLY
  if (file_) ::madvise(data_, mapped_bytes(bytes_), MADV_REMOVE);  // Or the peers' mappings would keep the old pages.
#endif
  if (file_) file_ = shareable_file(bytes_);
  map_or_throw(bytes_, PROT_READ | PROT_WRITE, file_, data_);
}

std::shared_ptr<void>& Arena::registration(const void* device) {
  for (auto& [known, registration] : registrations_) {
    if (known == device) return registration;
  }
  return registrations_.emplace_back(device, nullptr).second;
}

}  // namespace paceline

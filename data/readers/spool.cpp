#include "data/readers/spool.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "base/errors.hpp"

namespace paceline::data {
namespace {

constexpr std::size_t spool_block_bytes = std::size_t{1} << 18;
constexpr const char* remedy = "make room, or set PACELINE_CACHE to another folder";

}  // namespace

Spool::Spool(int descriptor, std::filesystem::path folder) : folder_(std::move(folder)) {
  std::FILE* file = descriptor < 0 ? nullptr : ::fdopen(descriptor, "r+b");
  require(file != nullptr);
  file_ = {file, std::fclose};
}

void Spool::require(bool success) const {
  if (!success) throw running_error("cannot keep the data in {}: {}; {}", folder_.string(), errno_text(), remedy);
}

Spool Spool::nameless(const std::filesystem::path& folder) {
  std::string name = folder / "paceline-XXXXXX";
  const int descriptor = ::mkostemp(name.data(), O_CLOEXEC);
  if (descriptor >= 0) ::unlink(name.c_str());
  return {descriptor, folder};
}

std::optional<Spool> Spool::open(const std::filesystem::path& path, bool creates) {
  const int descriptor = ::open(path.c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW | (creates ? O_CREAT : 0), 0600);
  if (descriptor < 0) return std::nullopt;
  return Spool(descriptor, path.parent_path());
}

std::size_t Spool::size() {
  require(std::fflush(file_.get()) == 0 && ::fseeko(file_.get(), 0, SEEK_END) == 0);
  return static_cast<std::size_t>(::ftello(file_.get()));
}

void Spool::clear() { require(::fseeko(file_.get(), 0, SEEK_SET) == 0 && ::ftruncate(descriptor(), 0) == 0); }

void Spool::append(std::span<const std::byte> bytes) {
  require(bytes.empty() || std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) == bytes.size());
}

// From the end backwards, so that no byte is overwritten before it is read.
void Spool::widen() {
  for (auto end = size(); end > 0;) {
    std::vector<std::uint8_t> bytes(std::min(end, spool_block_bytes));
    end -= bytes.size();
    require(::pread(descriptor(), bytes.data(), bytes.size(), static_cast<off_t>(end)) == std::ssize(bytes));
    const std::vector<float> floats(bytes.begin(), bytes.end());
    require(::fseeko(file_.get(), static_cast<off_t>(end * sizeof(float)), SEEK_SET) == 0);
    append(std::as_bytes(std::span(floats)));
  }
  (void)size();
}

void Spool::require_room(double bytes) const {
  std::error_code unknown;
  const auto free = static_cast<double>(std::filesystem::space(folder_, unknown).available);
  if (unknown || bytes <= free) return;
  throw input_error("the data would take {:.1f} GB, but {} has only {:.1f} free; {}", bytes / 1e9, folder_.string(),
                    free / 1e9, remedy);
}

std::shared_ptr<const void> Spool::map() {
  const auto bytes = size();
  void* memory = ::mmap(nullptr, bytes, PROT_READ, MAP_SHARED, descriptor(), 0);
  require(memory != MAP_FAILED);
  ::madvise(memory, bytes, MADV_RANDOM);
  return {memory, [bytes, file = file_](void* mapped) { ::munmap(mapped, bytes); }};
}

}  // namespace paceline::data

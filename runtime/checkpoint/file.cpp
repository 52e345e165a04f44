#include "runtime/checkpoint/file.hpp"

#include <sys/stat.h>

#include <paceline/checkpoint.hpp>

#include "base/system.hpp"
#include "runtime/wire/archive.hpp"

namespace paceline {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t checkpoint_magic = 0x54504B4345434150;  // "PACECKPT"
// Each version is named for what it added.
constexpr std::uint32_t dense_version = 1;
constexpr std::uint32_t sparse_version = 2;
constexpr std::uint32_t blocks_version = 3;
constexpr std::uint32_t chain_version = 4;
// The kernel then uses the same pages again, which costs far less than fresh ones, and pushes no data set out of
// memory.
constexpr std::size_t max_cached_bytes = std::size_t{8} << 20;

std::shared_ptr<XXH3_state_t> new_hash() {
  std::shared_ptr<XXH3_state_t> hash(::XXH3_createState(), ::XXH3_freeState);
  ::XXH3_64bits_reset(hash.get());
  return hash;
}

struct Source {
  Source(const fs::path& path, std::uint64_t start, std::optional<std::uint64_t> size)
      : file(std::make_shared<File>(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK))), offset(start) {
    struct stat status{};
    if (!*file || ::fstat(file->get(), &status) != 0) throw Error(errno_text(), Error::Kind::input);
    bytes = size.value_or(status.st_size);
  }

  std::shared_ptr<File> file;  // It stays open for a second pass. A part that a later save removes is an error.
  std::uint64_t offset;
  std::uint64_t bytes = 0;
};

class FileReader {
 public:
  explicit FileReader(Source source)
      : source_(std::move(source)), read_(source_.bytes, [this](std::span<char> to) { take(to); }, "it ends too soon") {
    if (read_.next<std::uint64_t>() != checkpoint_magic) throw Error("it does not start as a checkpoint does");
    read_(version);
    require_checksum();  // So that damage to the version is not taken for a later release.
    if (version < dense_version || version > chain_version) {
      throw input_error("it has format {}, and this release reads up to {}; use a later one", version, chain_version);
    }
    read_.has_ages = version >= chain_version;
    has_blocks = version >= chain_version ? read_.next<bool>() : version == blocks_version;
    read_(snapshot.workers, snapshot.tables);
    if (version >= sparse_version) read_(snapshot.sparse_tables);
    require_checksum(!has_blocks);
  }
  FileReader(const FileReader&) = delete;
  FileReader& operator=(const FileReader&) = delete;

  std::optional<Block> next() {
    if (has_ended_) return std::nullopt;
    auto block = read_.next<std::optional<Block>>();
    if (!block) read_(contents.parts);
    if (!block && version >= chain_version) read_(contents.chain);
    require_checksum(!block);
    return block;
  }

  std::uint32_t version = 0;
  bool has_blocks = false;
  Snapshot snapshot;
  Contents contents;  // These two are known at the end.
  std::uint64_t checksum = 0;

 private:
  void take(std::span<char> bytes) {
    while (!bytes.empty()) {  // In pieces that are still in cache when they are hashed.
      const auto count = ::pread(source_.file->get(), bytes.data(), std::min(bytes.size(), block_bytes),
                                 static_cast<off_t>(source_.offset));
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) throw Error(errno_text(), Error::Kind::input);
      read_.require(count > 0);
      ::XXH3_64bits_update(hash_.get(), bytes.data(), static_cast<std::size_t>(count));
      source_.offset += static_cast<std::uint64_t>(count);
      bytes = bytes.subspan(static_cast<std::size_t>(count));
    }
  }

  void require_checksum(bool is_last = false) {
    checksum = ::XXH3_64bits_digest(hash_.get());
    if (read_.next<std::uint64_t>() != checksum) throw Error("its checksum is wrong");
    if (is_last && !read_.at_end()) throw Error("it goes on after its end");
    has_ended_ = is_last;
  }

  Source source_;
  std::shared_ptr<XXH3_state_t> hash_ = new_hash();
  wire::Reader read_;
  bool has_ended_ = false;
};

auto naming_checkpoint(const fs::path& path, const auto& read) {
  try {
    return read();
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::input) throw input_error("cannot read {}: {}", path.string(), error.what());
    throw running_error("the checkpoint {} is damaged: {}", path.string(), error.what());
  }
}

// A file's own blocks, and then those of its parts, from the oldest link on.
class Blocks {
 public:
  Blocks(fs::path file, const Source& source)
      : file_(std::move(file)),
        manifest_(naming_checkpoint(file_, [&] { return std::make_unique<FileReader>(source); })) {}

  std::optional<Block> next() {
    auto block = naming_checkpoint(file_, [&] { return manifest_->next(); });
    const auto& [own, chain] = manifest_->contents;
    while (!block && link_ <= chain.earlier.size()) {
      const auto& parts = link_ < chain.earlier.size() ? chain.earlier[link_].parts : own;
      if (at_ < parts.size()) {
        block = next_of(parts[at_]);
      } else {
        at_ = 0;
        ++link_;
      }
    }
    return block;
  }

 private:
  std::optional<Block> next_of(const Part& part) {
    const auto path = file_.parent_path() / fs::path(part.name).filename();
    const Chain& chain = manifest_->contents.chain;
    if (!reader_ && !chain.earlier.empty() && ::access(path.c_str(), F_OK) != 0 && errno == ENOENT) {
      throw input_error("link {} of the {} in the checkpoint {} is missing: there is no {}", link_ + 1,
                        chain.earlier.size() + 1, file_.parent_path().string(), path.filename().string());
    }
    return naming_checkpoint(path, [&] {
      if (!reader_) reader_ = std::make_unique<FileReader>(Source(path, 0, {}));
      auto block = reader_->next();
      if (block)
        return link_ < chain.earlier.size() ? chain.aged(std::move(*block), chain.earlier[link_]) : std::move(block);
      ++at_;
      if (std::exchange(reader_, nullptr)->checksum != part.checksum) throw Error("it is of another save");
      return block;
    });
  }

  fs::path file_;
  std::unique_ptr<FileReader> manifest_;
  std::unique_ptr<FileReader> reader_;
  std::size_t link_ = 0;
  std::size_t at_ = 0;
};

}  // namespace

std::uint64_t CheckpointWriter::write(const auto&... values) {
  wire::Writer writer([this](std::string_view bytes) {
    while (!bytes.empty()) {
      const auto count = ::write(file_.get(), bytes.data(), std::min(bytes.size(), block_bytes));
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) throw Error(errno_text());
      ::XXH3_64bits_update(hash_.get(), bytes.data(), static_cast<std::size_t>(count));
      bytes.remove_prefix(static_cast<std::size_t>(count));
      cached_bytes_ += static_cast<std::size_t>(count);
      if (cached_bytes_ < max_cached_bytes) continue;
      cached_bytes_ = 0;
      if (!drop_from_cache(file_.get())) throw Error(errno_text());
    }
  });
  writer(values...);
  const std::uint64_t checksum = ::XXH3_64bits_digest(hash_.get());
  writer(checksum);
  return checksum;
}

CheckpointWriter::CheckpointWriter(const fs::path& file, const Snapshot& snapshot, bool is_outline)
    : file_(File::opened(::open(file.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666), "open it")), hash_(new_hash()) {
  write(checkpoint_magic, chain_version);
  write(is_outline, snapshot.workers, snapshot.tables, snapshot.sparse_tables);
}

void CheckpointWriter::add(const std::vector<Block>& blocks) {
  for (const Block& block : blocks) write(true, block);
}

std::uint64_t CheckpointWriter::finish(const Contents& contents) {
  const auto checksum = write(false, contents);
  if (!sync_to_disk(file_.get())) throw Error(errno_text());
  return checksum;
}

SavedState open_checkpoint(const fs::path& path, std::uint64_t offset, std::optional<std::uint64_t> bytes) {
  const auto file = find_checkpoint(path).value_or(path);
  return naming_checkpoint(file, [&] {
    const Source source(file, offset, bytes);
    FileReader reader(source);
    SavedState saved = saved_state_of(std::move(reader.snapshot));
    saved.has_values = !reader.has_blocks;
    if (saved.has_values) return saved;
    saved.blocks = [file, source] {
      return [blocks = std::make_shared<Blocks>(file, source)] { return blocks->next(); };
    };
    return saved;
  });
}

Contents contents_of(const fs::path& path, std::uint64_t offset, std::optional<std::uint64_t> bytes) try {
  FileReader reader(Source(find_checkpoint(path).value_or(path), offset, bytes));
  return reader.next() ? Contents() : std::move(reader.contents);
} catch (const Error&) {
  return {};
}

void write_checkpoint(const fs::path& file, const Snapshot& snapshot) {
  Draft draft(file);
  try {
    const CheckpointWriter whole(draft.path(), snapshot, false);
  } catch (const Error& error) {
    throw running_error("cannot write the checkpoint {}: {}", file.string(), error.what());
  }
  draft.commit();
}

Snapshot read_checkpoint(const fs::path& path) {
  const SavedState saved = open_checkpoint(path);
  if (saved.has_values) return std::move(*saved.outline);
  std::uint64_t floats = 0;  // So that a wrong shape cannot ask for more memory than the files fill.
  for (const BlockSource source = saved.blocks(); const auto block = source();) {
    if (const auto* dense = std::get_if<DenseBlock>(&*block)) floats += dense->values.size();
  }
  SnapshotBuilder builder(*saved.outline, {}, floats);
  for (const BlockSource source = saved.blocks(); const auto block = source();)
    naming_checkpoint(path, [&] { builder.add(*block); });
  return naming_checkpoint(path, [&] { return builder.finish(); });
}

}  // namespace paceline

#pragma once

#include <xxhash.h>

#include "base/files.hpp"
#include "runtime/checkpoint/blocks.hpp"
#include "runtime/checkpoint/chain.hpp"
#include "transport/file.hpp"

/// A checkpoint is one file, or a folder with a manifest and the parts that it names. docs/reference/formats.md
/// describes both. All of this blocks, and throws Error.
namespace paceline {

/// Writes a single file, a manifest or a part. Its errors do not name the file.
class CheckpointWriter {
 public:
  /// An `outline` is followed by blocks and by finish(). Otherwise this is the whole file.
  CheckpointWriter(const std::filesystem::path& file, const Snapshot& snapshot, bool is_outline);

  void add(const std::vector<Block>& blocks);
  /// Syncs it, and returns its checksum.
  std::uint64_t finish(const Contents& contents);

 private:
  /// And then the checksum of all so far, which it returns.
  std::uint64_t write(const auto&... values);

  File file_;
  std::shared_ptr<XXH3_state_t> hash_;
  std::size_t cached_bytes_ = 0;
};

/// A checkpoint that appears at `path` whole or not at all. Other jobs may save there too.
class CheckpointDraft {
 public:
  CheckpointDraft(const std::filesystem::path& path, bool is_sharded);
  CheckpointDraft(const CheckpointDraft&) = delete;
  CheckpointDraft& operator=(const CheckpointDraft&) = delete;
  ~CheckpointDraft() { discard(); }

  /// Where to write the single file or the manifest.
  [[nodiscard]] std::filesystem::path file() const { return draft_->path(); }
  /// The same, if owners are to write parts beside it; otherwise empty.
  [[nodiscard]] std::string beside() const { return folder_.empty() ? "" : file().string(); }
  /// For a save that stands on these parts of earlier ones.
  void keep(std::set<std::string> parts) { kept_ = std::move(parts); }
  /// It then removes the other parts of earlier saves.
  void commit();
  /// Unless it is committed. Nothing else may be called after either.
  void discard() noexcept;

  /// For when its writer is lost. If that was only frozen, it might otherwise replace a later checkpoint as it wakes.
  static void revoke_all(const std::filesystem::path& path, bool is_sharded);
  /// Empty if this host does not see the draft.
  [[nodiscard]] static std::filesystem::path part_beside(const std::filesystem::path& draft, std::string_view owner);

 private:
  void remove_parts(const std::function<bool(const std::string& token)>& is_unused) const;

  std::filesystem::path folder_;
  std::unique_ptr<Draft> draft_;
  std::set<std::string> kept_;
};

/// The file to read first, or nothing if `path` does not exist, or is a folder that is empty or whose first save was
/// cut short.
[[nodiscard]] std::optional<std::filesystem::path> find_checkpoint(const std::filesystem::path& path);
/// It may lie at `offset` within another file.
[[nodiscard]] SavedState open_checkpoint(const std::filesystem::path& path, std::uint64_t offset = 0,
                                         std::optional<std::uint64_t> bytes = {});
/// The same for the end of an incremental checkpoint's manifest. It is empty if there is none, or that cannot be read.
[[nodiscard]] Contents contents_of(const std::filesystem::path& path, std::uint64_t offset = 0,
                                   std::optional<std::uint64_t> bytes = {});

}  // namespace paceline

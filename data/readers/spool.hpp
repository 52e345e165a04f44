#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>

namespace paceline::data {

/// A file that is written from start to end, and then mapped. Methods throw Error.
class Spool {
 public:
  /// One with no name in `folder`, so that it goes with its last mapping.
  [[nodiscard]] static Spool nameless(const std::filesystem::path& folder);
  /// Nothing if it cannot be opened.
  [[nodiscard]] static std::optional<Spool> open(const std::filesystem::path& path, bool creates);

  [[nodiscard]] int descriptor() const { return ::fileno(file_.get()); }
  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] std::size_t size();
  void clear();
  void append(std::span<const std::byte> bytes);
  /// Turns each of the bytes so far into a float.
  void widen();
  /// Throws unless the disk has room for so many more.
  void require_room(double bytes) const;
  /// Read-only, and without read-ahead. The file stays open, and keeps its lock, as long as the result lives.
  [[nodiscard]] std::shared_ptr<const void> map();

 private:
  Spool(int descriptor, std::filesystem::path folder);
  void require(bool success) const;

  std::shared_ptr<std::FILE> file_;
  std::filesystem::path folder_;
};

}  // namespace paceline::data

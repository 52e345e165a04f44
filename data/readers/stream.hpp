#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace paceline::data {

/// A file, or a member of a zip file.
struct Entry {
  std::filesystem::path path;
  std::string member;
  /// The columns that its folders stand for, as in `year=2024/`, with their values.
  std::vector<std::pair<std::string, std::string>> partitions;

  [[nodiscard]] std::string name() const { return member.empty() ? path.string() : path.string() + ":" + member; }
};

/// The bytes of an entry. A gzip file is unpacked, whatever its name. Methods throw Error, naming the entry.
class Stream {
 public:
  explicit Stream(const Entry& entry);

  /// Reads less only at the end.
  std::size_t read(std::span<std::byte> to);
  /// Throws if there is more. Reading to the end also has the checksum tested.
  void require_end();

  [[nodiscard]] const std::string& name() const { return name_; }

 private:
  std::string name_;
  std::function<std::size_t(std::span<std::byte>)> read_;
};

[[nodiscard]] std::vector<Entry> members_of(const std::filesystem::path& zip_file);

}  // namespace paceline::data

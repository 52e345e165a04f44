#include "data/readers/stream.hpp"

#include <zip.h>
#include <zlib.h>

#include <memory>

#include "base/errors.hpp"

namespace paceline::data {
namespace {

using Read = std::function<std::size_t(std::span<std::byte>)>;

Read open_file(const std::string& name) {
  gzFile opened = gzopen(name.c_str(), "rbe");
  if (opened == nullptr) throw input_error("cannot read {}: {}", name, errno_text());
  gzbuffer(opened, 1U << 17);
  return [name, file = std::shared_ptr<gzFile_s>(opened, gzclose)](std::span<std::byte> to) {
    const auto count = gzfread(to.data(), 1, to.size(), file.get());
    int status = Z_OK;
    gzerror(file.get(), &status);
    if (status == Z_ERRNO) throw input_error("cannot read {}: {}", name, errno_text());
    if (status == Z_BUF_ERROR) throw input_error("{} is truncated: its gzip stream stops short; fetch it again", name);
    if (status != Z_OK) throw input_error("{} is damaged: its gzip stream is corrupt; fetch it again", name);
    return count;
  };
}

std::shared_ptr<zip_t> open_zip(const std::filesystem::path& path) {
  int status = 0;
  zip_t* archive = zip_open(path.c_str(), ZIP_RDONLY, &status);
  if (status == ZIP_ER_OPEN) throw input_error("cannot read {}: {}", path.string(), errno_text());
  if (archive == nullptr) throw input_error("{} is truncated, or is no zip file; fetch it again", path.string());
  return {archive, zip_discard};
}

Read open_member(const Entry& entry) {
  const auto archive = open_zip(entry.path);
  zip_file_t* opened = zip_fopen(archive.get(), entry.member.c_str(), 0);
  if (opened == nullptr) throw input_error("cannot read {}: {}", entry.name(), zip_strerror(archive.get()));
  const std::shared_ptr<zip_file_t> file(opened, [archive](zip_file_t* done) { zip_fclose(done); });
  return [name = entry.name(), file](std::span<std::byte> to) {
    std::size_t total = 0;
    for (zip_int64_t count = 1; count > 0 && total < to.size(); total += static_cast<std::size_t>(count)) {
      count = zip_fread(file.get(), &to[total], to.size() - total);
      if (count < 0) throw input_error("{} is damaged: {}; fetch it again", name, zip_file_strerror(file.get()));
    }
    return total;
  };
}

}  // namespace

Stream::Stream(const Entry& entry)
    : name_(entry.name()), read_(entry.member.empty() ? open_file(name_) : open_member(entry)) {}

std::size_t Stream::read(std::span<std::byte> to) { return read_(to); }

void Stream::require_end() {
  std::byte surplus{};
  if (read({&surplus, 1}) != 0) throw input_error("{} is longer than its header says; fetch it again", name_);
}

std::vector<Entry> members_of(const std::filesystem::path& zip_file) {
  const auto archive = open_zip(zip_file);
  std::vector<Entry> members;
  for (zip_int64_t index = 0; index < zip_get_num_entries(archive.get(), 0); ++index) {
    const char* name = zip_get_name(archive.get(), static_cast<zip_uint64_t>(index), 0);
    if (name != nullptr && *name != '\0') members.push_back({zip_file, name});
  }
  return members;
}

}  // namespace paceline::data

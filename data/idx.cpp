#include "data/idx.hpp"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <memory>
#include <span>

#include "base/errors.hpp"

namespace paceline::data {
namespace {

constexpr std::uint8_t unsigned_bytes = 0x08;
constexpr std::size_t max_dimensions = 4;
constexpr std::size_t max_values = std::size_t{16} << 30;
// Memory grows with what the file really holds, not with what its header claims.
constexpr std::size_t read_bytes = std::size_t{4} << 20;

class Source {
 public:
  explicit Source(const std::filesystem::path& path)
      : name_(path.string()), file_(gzopen(path.c_str(), "rb"), gzclose) {
    if (!file_) throw input_error("{}: {}", name_, errno_text());
    gzbuffer(file_.get(), 1U << 18);
  }

  // Reads less only at the end of the file.
  std::size_t read(std::span<std::uint8_t> to) {
    const int count = gzread(file_.get(), to.data(), static_cast<unsigned>(to.size()));
    int status = Z_OK;
    gzerror(file_.get(), &status);
    if (status == Z_ERRNO) throw input_error("{}: {}", name_, errno_text());
    if (status == Z_BUF_ERROR) throw fault("is truncated: its gzip stream stops short");
    if (status != Z_OK || count < 0) throw fault("is damaged: its gzip stream is corrupt");
    return static_cast<std::size_t>(count);
  }

  std::array<std::uint8_t, 4> read_word() {
    std::array<std::uint8_t, 4> word{};
    if (read(word) != word.size()) throw fault("is truncated: it ends within its header");
    return word;
  }

  [[nodiscard]] Error fault(std::string_view what) const { return input_error("{} {}; fetch it again", name_, what); }

 private:
  std::string name_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

}  // namespace

IdxArray read_idx(const std::filesystem::path& path) {
  Source source(path);
  const auto magic = source.read_word();
  if (magic[0] != 0 || magic[1] != 0 || magic[3] == 0) throw source.fault("is not an IDX file");
  if (magic[2] != unsigned_bytes || magic[3] > max_dimensions) {
    throw input_error("{} has IDX type 0x{:02x} and {} dimensions, but only unsigned bytes (0x08) in up to {} are read",
                      path.string(), magic[2], magic[3], max_dimensions);
  }
  IdxArray array;
  std::size_t count = 1;
  while (array.shape.size() < magic[3]) {
    std::size_t extent = 0;
    for (const auto byte : source.read_word()) extent = extent << 8 | byte;
    if (extent == 0) throw input_error("{} holds no data: one of its dimensions is 0", path.string());
    if (extent > max_values / count) throw input_error("{} claims more than the limit of 16 GiB", path.string());
    count *= array.shape.emplace_back(extent);
  }
  while (array.values.size() < count) {
    const auto have = array.values.size();
    array.values.resize(std::min(count, have + read_bytes));
    if (const auto got = have + source.read(std::span(array.values).subspan(have)); got < array.values.size()) {
      throw source.fault(fmt::format("is truncated: it holds {} of {} values", got, count));
    }
  }
  // Reading on also makes zlib check the checksum.
  std::array<std::uint8_t, 1> surplus{};
  if (source.read(surplus) != 0) throw source.fault("is longer than its header says");
  return array;
}

}  // namespace paceline::data

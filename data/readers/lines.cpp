#include "data/readers/lines.hpp"

#include <unicode/ucnv.h>
#include <unicode/unistr.h>

#include <algorithm>
#include <cstring>

#include "data/readers/icu_status.hpp"
#include "data/readers/text.hpp"

namespace paceline::data {
namespace {

constexpr std::size_t block_bytes = std::size_t{64} << 10;
constexpr std::string_view byte_order_mark = "\uFEFF";

}  // namespace

Lines::Lines(const Entry& entry, std::size_t max_line_kib) : stream_(entry), max_line_kib_(max_line_kib) {}

void Lines::read_block() {
  const auto before = buffer_.size();
  buffer_.resize(before + block_bytes);
  const auto count = stream_.read(std::as_writable_bytes(std::span(buffer_).subspan(before)));
  buffer_.resize(before + count);
  is_read_ = count < block_bytes;
}

void Lines::convert() {
  std::u16string letters(buffer_.size() + 2, u'\0');  // A letter may have begun in the block before.
  char16_t* end = letters.data();
  const char* start = buffer_.data();
  IcuStatus status;
  ucnv_toUnicode(converter_.get(), &end, end + letters.size(), &start, start + buffer_.size(), nullptr,
                 static_cast<UBool>(is_read_), status);
  has_bad_bytes_ = status.isFailure() != 0;
  buffer_.clear();
  icu::UnicodeString(letters.data(), static_cast<std::int32_t>(end - letters.data())).toUTF8String(buffer_);
}

bool Lines::refill() {
  buffer_.clear();
  if (!has_bad_bytes_) {
    read_block();
    // A file's first other letter may come after gigabytes of digits, so only then is there anything to detect.
    if (!converter_ && std::ranges::any_of(buffer_, [](unsigned char byte) { return byte >= 0x80; })) {
      read_block();
      encoding_ = encoding_of(buffer_);
      IcuStatus status;
      converter_ = {ucnv_open(encoding_.c_str(), status), ucnv_close};
      ucnv_setToUCallBack(converter_.get(), UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr, nullptr, status);
      status.require_success();
    }
    if (converter_) convert();
  }
  if (buffer_.find('\0') != std::string::npos) throw input_error("{} is not a text file", name());
  if (has_bad_bytes_ && buffer_.empty()) {
    throw input_error("{}:{}: the file is in {}, but this line is not; save it as UTF-8", name(), number_ + 1,
                      encoding_);
  }
  at_ = !std::exchange(has_started_, true) && buffer_.starts_with(byte_order_mark) ? byte_order_mark.size() : 0;
  return at_ < buffer_.size() || (has_bad_bytes_ && !buffer_.empty());
}

bool Lines::next(std::string& line) {
  line.clear();
  while (at_ < buffer_.size() || refill()) {
    if (std::exchange(follows_return_, false) && buffer_[at_] == '\n') {
      ++at_;
      continue;
    }
    const auto length = std::strcspn(&buffer_[at_], "\r\n");
    line.append(buffer_, at_, length);
    if (line.size() > max_line_kib_ << 10) {
      throw input_error("{}:{}: the line is longer than {} KiB", name(), number_ + 1, max_line_kib_);
    }
    at_ += length;
    if (at_ == buffer_.size()) continue;
    follows_return_ = buffer_[at_++] == '\r';
    ++number_;
    return true;
  }
  number_ += line.empty() ? 0 : 1;
  return !line.empty();
}

}  // namespace paceline::data

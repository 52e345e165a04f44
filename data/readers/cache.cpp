#include "data/readers/cache.hpp"

#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <cstring>
#include <thread>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/errors.hpp"
#include "data/readers/formats.hpp"

namespace paceline::data {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Note, severity, text)

namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Time = std::chrono::steady_clock;

// It is part of each file's name, so raise it whenever a reader or the footer changes.
constexpr int cache_version = 2;
// A smaller source is read faster than it is looked up.
constexpr std::size_t least_cached_bytes = std::size_t{1} << 20;
constexpr std::chrono::days kept_time{30};
// Another process that converts the same source is given up on once its file has not grown for so long.
constexpr std::chrono::seconds patience{60};

std::string hash_of(const std::string& text) { return fmt::format("{:016x}", XXH3_64bits(text.data(), text.size())); }

// The first half of a file's name says what was read and how, and the second in what state that was.
struct Key {
  Key(const Source& source, const Wishes& wishes) {
    const auto& origin = source.folder.empty() ? source.files.front().path : source.folder;
    what = hash_of(fmt::format("{}\n{}\n{} {} {}\n{}\n{}", fs::absolute(origin).string(), source.files.front().member,
                               text_of(wishes.layout), static_cast<int>(wishes.follows), wishes.needs_labels,
                               fmt::join(wishes.ignored, "\t"), fmt::join(wishes.kept, "\t")));
    state = std::to_string(cache_version);
    for (const Entry& file : source.files) add(file);
    for (const Entry& file : source.class_names) add(file);
    if (source.labels) add(*source.labels);
  }

  void add(const Entry& file) {
    struct stat status{};
    if (::stat(file.path.c_str(), &status) != 0) throw input_error("cannot read {}: {}", file.name(), errno_text());
    bytes += static_cast<std::size_t>(status.st_size);
    std::error_code unknown;
    state = hash_of(fmt::format("{} {} {} {} {} {}", state, fs::absolute(file.name()).string(), status.st_size,
                                status.st_ino, status.st_ctime,
                                fs::last_write_time(file.path, unknown).time_since_epoch().count()));
  }

  [[nodiscard]] std::string file_name() const { return fmt::format("{}-{}.samples", what, state); }

  std::string what;
  std::string state;
  std::size_t bytes = 0;
};

// After the values come their hashes, the labels, the rest as JSON, and the JSON's size.
void write_footer(Spool& spool, const Contents& contents) {
  const auto text = Json{
      {"floats", contents.values.are_floats},
      {"count", contents.count},
      {"names", contents.names},
      {"layout", text_of(contents.layout)},
      {"notes",
       contents.notes}}.dump(-1, ' ', false, Json::error_handler_t::replace);
  const std::uint64_t size = text.size();
  spool.append(std::as_bytes(std::span(contents.hashes)));
  spool.append(std::as_bytes(std::span(contents.labels)));
  spool.append(std::as_bytes(std::span(text)));
  spool.append(std::as_bytes(std::span(&size, 1)));
}

// Nothing if it is damaged.
std::optional<Contents> read_footer(Spool& spool) {
  auto rest = spool.size();
  const auto take = [&](void* to, std::size_t bytes) {
    rest -= bytes;
    return ::pread(spool.descriptor(), to, bytes, static_cast<off_t>(rest)) == static_cast<ssize_t>(bytes);
  };
  std::uint64_t size = 0;
  if (rest < sizeof size || !take(&size, sizeof size) || size > rest) return std::nullopt;
  std::string text(size, '\0');
  if (!take(text.data(), size)) return std::nullopt;
  Contents contents;
  try {
    const auto json = Json::parse(text);
    contents = {.count = json.at("count"),
                .names = json.at("names"),
                .layout = layout_of(json.at("layout").get<std::string>()),
                .notes = json.at("notes")};
    contents.values = {{}, contents.layout.shape.value_or(Shape()), json.at("floats")};
  } catch (const std::exception&) {
    return std::nullopt;
  }
  const auto take_all = [&](auto& items, std::size_t length) {
    items.resize(length);
    for (auto end = length; end > 0;) {  // One read gives no more than 2 GiB.
      const auto count = std::min<std::size_t>(end, 1U << 24);
      end -= count;
      if (!take(&items[end], count * sizeof items[end])) return false;
    }
    return true;
  };
  const auto labels = contents.names.empty() ? 0 : contents.count;
  if (rest != contents.count * (contents.values.row_bytes() + sizeof(std::uint64_t)) + labels * sizeof(std::uint32_t) ||
      !take_all(contents.labels, labels) || !take_all(contents.hashes, contents.count)) {
    return std::nullopt;
  }
  if (labels > 0 && std::ranges::max(contents.labels) >= contents.names.size()) return std::nullopt;
  contents.values.memory = spool.map();
  return contents;
}

fs::path cache_folder() {
  const auto given = [](const char* name) {
    const char* value = std::getenv(name);
    return fs::path(value == nullptr ? "" : value);
  };
  if (auto own = given("PACELINE_CACHE"); !own.empty()) return own;
  if (const auto all = given("XDG_CACHE_HOME"); !all.empty()) return all / "paceline";
  return given("HOME").empty() ? "" : given("HOME") / ".cache/paceline";
}

// A file system without locks grants them all.
bool lock(const Spool& spool, int kind) {
  return ::flock(spool.descriptor(), kind | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

// Whoever maps a file holds a shared lock on it.
void remove_outdated(const fs::path& file, const Key& key) {
  std::error_code stays;
  for (const auto& entry : fs::directory_iterator(file.parent_path(), stays)) {
    const auto& other = entry.path();
    if (other.stem() == file.stem() || (other.extension() != ".samples" && other.extension() != ".samples-draft")) {
      continue;
    }
    const bool is_old = entry.last_write_time(stays) < fs::file_time_type::clock::now() - kept_time;
    if (!is_old && !other.filename().string().starts_with(key.what)) continue;
    if (const auto spool = Spool::open(other, false); spool && lock(*spool, LOCK_EX)) fs::remove(other, stays);
  }
}

std::optional<Contents> look_up(const fs::path& file) {
  auto spool = Spool::open(file, false);
  if (!spool) return std::nullopt;
  (void)lock(*spool, LOCK_SH);
  ::futimens(spool->descriptor(), nullptr);
  return read_footer(*spool);
}

bool is_still_at(const Spool& spool, const fs::path& path) {
  struct stat opened{};
  struct stat named{};
  return ::fstat(spool.descriptor(), &opened) == 0 && ::stat(path.c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

Contents fill(Spool& spool, const fs::path& draft, const fs::path& file, const Source& source, const Wishes& wishes) {
  std::error_code stays;
  try {
    spool.clear();
    Contents contents = convert(source, wishes, spool);
    write_footer(spool, contents);
    (void)spool.size();
    if (::fsync(spool.descriptor()) != 0) throw running_error("cannot write {}: {}", draft.string(), errno_text());
    fs::rename(draft, file, stays);
    (void)lock(spool, LOCK_SH);
    return contents;
  } catch (const Error&) {
    fs::remove(draft, stays);
    throw;
  }
}

}  // namespace

Contents convert(const Source& source, const Wishes& wishes, Spool& spool) {
  Collector collector(spool, wishes);
  constexpr std::array readers{read_arrays, read_cifar, read_csv, read_images, read_libsvm};
  readers.at(static_cast<std::size_t>(source.format))(source, collector);
  Contents contents = collector.finish();
  contents.values.memory = spool.map();
  return contents;
}

std::optional<Contents> converted(const Source& source, const Wishes& wishes) {
  const auto folder = cache_folder();
  return folder.empty() ? std::nullopt : look_up(folder / Key(source, wishes).file_name());
}

Contents convert_once(const Source& source, const Wishes& wishes, const LogSink& log) {
  const Key key(source, wishes);
  const auto folder = cache_folder();
  const auto file = folder / key.file_name();
  const fs::path draft = file.string() + "-draft";
  const auto name = source.folder.empty() ? source.files.front().name() : source.folder.string();
  std::error_code shows_below;
  if (key.bytes >= least_cached_bytes) {
    fs::create_directories(folder, shows_below);
    std::size_t size = 0;
    for (auto grown_at = Time::now(); !folder.empty() && Time::now() - grown_at < patience;) {
      if (auto contents = look_up(file)) return std::move(*contents);
      auto spool = Spool::open(draft, true);
      if (!spool) break;
      if (lock(*spool, LOCK_EX) && is_still_at(*spool, draft)) {
        if (auto contents = look_up(file)) {
          fs::remove(draft, shows_below);
          return std::move(*contents);
        }
        log(Severity::info, fmt::format("converting {} once, into {}", name, folder.string()));
        remove_outdated(file, key);
        return fill(*spool, draft, file, source, wishes);
      }
      if (const auto now = spool->size(); std::exchange(size, now) != now) grown_at = Time::now();
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
    log(Severity::info, fmt::format("the cache {} cannot be used, so each process converts {}; set PACELINE_CACHE to a "
                                    "folder that can be written",
                                    folder.string(), name));
  }
  const auto scratch = fs::temp_directory_path(shows_below);
  Spool spool = Spool::nameless(shows_below ? folder : scratch);
  return convert(source, wishes, spool);
}

}  // namespace paceline::data

// docs/formats.md describes the file.

#include <sys/stat.h>
#include <xxhash.h>

#include <array>
#include <memory>

#include <paceline/checkpoint.hpp>

#include "base/files.hpp"
#include "transport/arena.hpp"

namespace paceline {
namespace {

namespace fs = std::filesystem;

constexpr std::array<char, 8> magic{'P', 'A', 'C', 'E', 'C', 'K', 'P', 'T'};
constexpr std::uint32_t dense_version = 1;  // It has no sparse tables.
constexpr std::uint32_t format_version = 2;
// Small enough to be still in cache when it is hashed.
constexpr std::size_t piece_bytes = std::size_t{256} << 10;
// The kernel then uses the same pages again, which costs far less than fresh ones, and pushes no data set out of
// memory.
constexpr std::size_t max_cached_bytes = std::size_t{8} << 20;

// A file, and the hash of all that has passed through it. `Stream` says which way that goes.
template <class Stream>
class Archive {
 public:
  void move_body(Snapshot& snapshot, std::uint32_t version) {
    all(snapshot.workers, snapshot.tables);
    if (version > dense_version) all(snapshot.sparse_tables);
  }
  void operator()(SparseState& table) {
    all(table.clock, table.samples, table.width, table.keys, table.floats, table.integers, table.slots, table.steps);
  }
  void operator()(TableState& table) { all(table.clock, table.samples, table.tensors); }
  void operator()(TensorState& tensor) { all(tensor.shape, tensor.steps, tensor.weights, tensor.slots); }

  template <class Number>
    requires std::is_arithmetic_v<Number>
  void operator()(Number& number) {
    move({reinterpret_cast<char*>(&number), sizeof number});
  }

  [[nodiscard]] std::uint64_t hash() const { return ::XXH3_64bits_digest(hash_.get()); }
  [[nodiscard]] int descriptor() const { return file_.get(); }

  void move(std::span<char> bytes) {
    while (!bytes.empty()) {
      const auto count = stream().move_some(bytes.first(std::min(bytes.size(), piece_bytes)));
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) throw Error(errno_text(), Error::Kind::input);
      if (count == 0) throw Error("it ends too soon");
      ::XXH3_64bits_update(hash_.get(), bytes.data(), static_cast<std::size_t>(count));
      bytes = bytes.subspan(static_cast<std::size_t>(count));
    }
  }

 private:
  friend Stream;
  explicit Archive(File file) : file_(std::move(file)) { ::XXH3_64bits_reset(hash_.get()); }

  Stream& stream() { return static_cast<Stream&>(*this); }
  void all(auto&... values) { (stream()(values), ...); }

  File file_;
  std::unique_ptr<XXH3_state_t, decltype(&::XXH3_freeState)> hash_{::XXH3_createState(), ::XXH3_freeState};
};

template <class T>
concept Numbers = std::is_arithmetic_v<typename T::value_type>;

template <Numbers Sequence>
std::span<char> bytes_of(Sequence& values) {
  return {reinterpret_cast<char*>(values.data()), values.size() * sizeof(typename Sequence::value_type)};
}

class Writer final : public Archive<Writer> {
 public:
  explicit Writer(File file) : Archive(std::move(file)) {}
  using Archive::operator();

  ssize_t move_some(std::span<char> bytes) {
#ifdef POSIX_FADV_DONTNEED
    if (cached_bytes_ >= max_cached_bytes) {
      if (::fdatasync(descriptor()) != 0) return -1;
      ::posix_fadvise(descriptor(), 0, 0, POSIX_FADV_DONTNEED);
      cached_bytes_ = 0;
    }
#endif
    cached_bytes_ += bytes.size();
    return ::write(descriptor(), bytes.data(), bytes.size());
  }

  void operator()(Numbers auto& values) {
    count(values.size());
    move(bytes_of(values));
  }
  void operator()(std::vector<std::string>& texts) {
    count(texts.size());
    for (auto& text : texts) (*this)(text);
  }
  template <class Value>
  void operator()(std::map<std::string, Value>& entries) {
    count(entries.size());
    for (auto& [key, value] : entries) {
      std::string name = key;
      (*this)(name);
      (*this)(value);
    }
  }

 private:
  void count(std::uint64_t number) { (*this)(number); }

  std::size_t cached_bytes_ = 0;
};

// It allocates only for what the file can hold.
class Reader final : public Archive<Reader> {
 public:
  Reader(File file, std::uint64_t bytes) : Archive(std::move(file)), left_(bytes) {}
  using Archive::operator();

  ssize_t move_some(std::span<char> bytes) {
    const auto count = ::read(descriptor(), bytes.data(), std::min<std::uint64_t>(bytes.size(), left_));
    if (count > 0) left_ -= static_cast<std::uint64_t>(count);
    return count;
  }
  [[nodiscard]] bool at_end() const { return left_ == 0; }

  template <Numbers Sequence>
  void operator()(Sequence& values) {
    values.resize(count(sizeof(typename Sequence::value_type)));
    move(bytes_of(values));
  }
  void operator()(std::vector<std::string>& texts) {
    for (auto left = count(sizeof(std::uint64_t)); left > 0; --left) (*this)(texts.emplace_back());
  }
  template <class Value>
  void operator()(std::map<std::string, Value>& entries) {
    for (auto left = count(sizeof(std::uint64_t)); left > 0; --left) {
      std::string name;
      (*this)(name);
      const auto [entry, is_new] = entries.try_emplace(std::move(name));
      if (!is_new) throw Error("it has one name twice");
      (*this)(entry->second);
    }
  }

 private:
  std::size_t count(std::size_t least_bytes_each) {
    std::uint64_t number = 0;
    (*this)(number);
    if (number > left_ / least_bytes_each) throw Error("it ends too soon");
    return number;
  }

  std::uint64_t left_;
};

void write_all(Writer& writer, const Snapshot& snapshot) {
  auto name = magic;
  auto version = format_version;
  writer.move(name);
  writer(version);
  auto hash = writer.hash();
  writer(hash);
  // One list of fields serves both directions; writing changes nothing.
  writer.move_body(const_cast<Snapshot&>(snapshot), version);
  hash = writer.hash();
  writer(hash);
}

void require_hash(Reader& reader) {
  const auto expected = reader.hash();
  std::uint64_t stored = 0;
  reader(stored);
  if (stored != expected) throw Error("its checksum is wrong");
}

Snapshot read_all(Reader& reader) {
  std::array<char, 8> name{};
  reader.move(name);
  if (name != magic) throw Error("it does not start as a checkpoint does");
  std::uint32_t version = 0;
  reader(version);
  require_hash(reader);  // So that damage to the version is not taken for a later release.
  if (version < dense_version || version > format_version) {
    throw input_error("it has format {}, and this release reads up to {}; use a later one", version, format_version);
  }
  Snapshot snapshot;
  reader.move_body(snapshot, version);
  require_hash(reader);
  if (!reader.at_end()) throw Error("it goes on after its end");
  return snapshot;
}

}  // namespace

void write_checkpoint(const fs::path& file, const Snapshot& snapshot) {
  Draft draft(file);
  try {
    Writer writer(File::opened(::open(draft.path().c_str(), O_WRONLY | O_CLOEXEC), "open it"));
    write_all(writer, snapshot);
  } catch (const Error& error) {
    throw running_error("cannot write the checkpoint {}: {}", file.string(), error.what());
  }
  draft.commit();
}

Snapshot read_checkpoint(const fs::path& file) {
  try {
    File opened(::open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    struct stat status{};
    if (!opened || ::fstat(opened.get(), &status) != 0) throw Error(errno_text(), Error::Kind::input);
    Reader reader(std::move(opened), static_cast<std::uint64_t>(status.st_size));
    return read_all(reader);
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::input) throw input_error("cannot read {}: {}", file.string(), error.what());
    throw running_error("the checkpoint {} is damaged: {}", file.string(), error.what());
  }
}

}  // namespace paceline

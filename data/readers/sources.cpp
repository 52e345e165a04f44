#include "data/readers/sources.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "base/errors.hpp"
#include "data/readers/columnar.hpp"
#include "data/readers/folders.hpp"
#include "data/readers/formats.hpp"
#include "data/readers/text.hpp"

namespace paceline::data {
namespace {

namespace fs = std::filesystem;
using Words = std::initializer_list<std::string_view>;

enum class Role : std::uint8_t { train, test, validation, none };

bool is_one_of(std::string_view word, Words words) { return std::ranges::count(words, word) > 0; }

// What a file's name says of it.
class Name {
 public:
  explicit Name(const Entry& entry)
      : text(lower(entry.member.empty() ? entry.path.filename().string() : entry.member)) {
    if (text.ends_with(".gz")) text.resize(text.size() - 3);
    extension = fs::path(text).extension().string();
    std::string word;
    for (const char letter : text + " ") {
      if (std::isalnum(static_cast<unsigned char>(letter)) != 0) {
        word += letter;
      } else if (!word.empty()) {
        add(std::exchange(word, ""));
      }
    }
  }

  [[nodiscard]] bool has(Words wanted) const {
    return std::ranges::any_of(words_, [&](const std::string& word) { return is_one_of(word, wanted); });
  }
  [[nodiscard]] Role role() const {
    if (has({"test", "testing", "testset", "t10k"}) || extension == ".t") return Role::test;
    if (has({"train", "training", "trainset"})) return Role::train;
    return has({"val", "valid", "validation"}) ? Role::validation : Role::none;
  }
  [[nodiscard]] bool is_labels() const {
    return (has({"y", "label", "labels", "target", "targets"}) && !has({"names"})) || text == "arr_1.npy";
  }
  [[nodiscard]] bool is_values() const {
    return (has({"x", "image", "images", "data", "features", "inputs"}) && !has({"names"})) || text == "arr_0.npy";
  }
  [[nodiscard]] bool is_columnar() const {
    return is_one_of(extension, {".parquet", ".pq", ".arrow", ".arrows", ".feather"});
  }
  // As Spark, Dask, pyarrow, DuckDB and Hugging Face name them.
  [[nodiscard]] bool is_part() const {
    const auto is_number = [](const std::string& word) { return word.find_first_not_of("0123456789") == word.npos; };
    const bool is_numbered =
        words_.size() == 3 && is_number(words_[1]) && (words_[0] == "data" || words_[0].size() == 32);
    return has({"part", "batch"}) || (is_columnar() && (is_numbered || text.find("-of-0") != std::string::npos));
  }
  [[nodiscard]] bool is_image() const { return is_one_of(extension, {".png", ".jpg", ".jpeg", ".jpe", ".jfif"}); }
  [[nodiscard]] std::optional<Format> format() const {
    if (is_columnar()) return Format::csv;
    if (extension == ".npy" || text.ends_with("ubyte") || has({"idx", "idx1", "idx2", "idx3", "idx4"})) {
      return Format::arrays;
    }
    if (extension == ".bin") return Format::cifar;
    if (is_one_of(extension, {".csv", ".tsv", ".tab"})) return Format::csv;
    if (is_one_of(extension, {".svm", ".libsvm", ".svmlight"})) return Format::libsvm;
    return std::nullopt;
  }

  std::string text;
  std::string extension;

 private:
  // As in xtrain or trainy, two words may be written as one.
  void add(const std::string& word) {
    for (const std::string role : {"train", "test", "val"}) {
      for (const std::string part : {"x", "y"}) {
        if (word == part + role || word == role + part) words_.insert(words_.end(), {role, part});
      }
    }
    words_.push_back(word);
  }

  std::vector<std::string> words_;
};

Error holds_both(const Entry& one, const Entry& other) {
  return input_error("there are both {} and {}; keep one data set in a folder, or name the file", one.name(),
                     other.name());
}

std::vector<Entry> class_name_files(const fs::path& folder) {
  std::vector<Entry> files;
  for (const auto& path : list_folder(folder)) {
    if (const Name name({path}); name.extension == ".txt" && name.has({"meta", "names"})) files.push_back({path});
  }
  return files;
}

Source arrays_among(const std::vector<Entry>& entries, std::vector<std::string>& unused) {
  std::vector<Entry> labels;
  std::vector<Entry> values;
  std::vector<Entry> others;
  for (const Entry& entry : entries) {
    const Name name(entry);
    (name.is_labels() ? labels : name.is_values() ? values : others).push_back(entry);
  }
  if (values.empty()) values.swap(others);
  if (values.empty()) throw input_error("{} holds labels, and no samples lie beside it", labels.front().name());
  if (values.size() > 1) throw holds_both(values[0], values[1]);
  if (labels.size() > 1) throw holds_both(labels[0], labels[1]);
  for (const Entry& other : others) unused.push_back(other.name());
  return {Format::arrays, values, labels.empty() ? std::nullopt : std::optional(labels.front())};
}

// Several files make one source only if they are CIFAR's batches, or the parts that Spark writes.
Source source_among(const std::vector<Entry>& entries, std::vector<std::string>& unused) {
  const auto format_of = [](const Entry& entry) {
    const auto format = Name(entry).format();
    return format ? *format : !is_columnar(entry) && looks_like_libsvm(entry) ? Format::libsvm : Format::csv;
  };
  Source source{format_of(entries.front()), entries};
  for (const Entry& entry : std::span(entries).subspan(1)) {
    const bool is_part = source.format == Format::arrays || Name(entry).is_part();
    if (!is_part || format_of(entry) != source.format) throw holds_both(entries.front(), entry);
  }
  if (source.format == Format::cifar) source.class_names = class_name_files(entries.front().path.parent_path());
  return source.format == Format::arrays ? arrays_among(entries, unused) : source;
}

// With no name that says so, any other is for training, and with no test set a validation set stands in.
template <class Read>
Sources by_role(const std::map<Role, std::vector<Entry>>& groups, Read read, std::vector<std::string> unused) {
  const auto first_of = [&](Role one, Role other) {
    return groups.contains(one) ? groups.find(one) : groups.find(other);
  };
  auto train = first_of(Role::train, Role::none);
  auto test = first_of(Role::test, Role::validation);
  if (train == groups.end()) std::swap(train, test);
  Sources sources{read(train->second, unused)};
  if (test != groups.end()) sources.test = read(test->second, unused);
  for (auto group = groups.begin(); group != groups.end(); ++group) {
    if (group == train || group == test) continue;
    for (const Entry& entry : group->second) unused.push_back(entry.name());
  }
  sources.unused = std::move(unused);
  return sources;
}

Sources among(const std::vector<Entry>& entries) {
  std::map<Role, std::vector<Entry>> groups;
  std::set<std::string> seen;  // torchvision leaves each file beside its archive.
  for (const Entry& entry : entries) {
    const Name name(entry);
    if (!seen.insert(entry.member.empty() ? name.text : entry.name()).second) continue;
    const Role role = name.role() == Role::none && !entry.member.empty() ? Name({entry.path}).role() : name.role();
    groups[role].push_back(entry);
  }
  return by_role(groups, source_among, {});
}

std::vector<Entry> arrays_in(const fs::path& archive) {
  auto members = members_of(archive);
  std::erase_if(members, [](const Entry& member) { return Name(member).extension != ".npy"; });
  if (members.empty()) throw input_error("{} holds no arrays", archive.string());
  return members;
}

// NOLINTNEXTLINE(misc-no-recursion): max_depth bounds it.
void add_images(const fs::path& folder, Sources& sources, int depth) {
  if (depth > max_depth) throw input_error("{} lies more than {} folders deep", folder.string(), max_depth);
  const auto before = sources.train.files.size();
  for (const auto& path : list_folder(folder)) {
    const Name name({path});
    if (name.is_image()) {
      sources.train.files.push_back({path});
    } else if (is_folder(path)) {
      add_images(path, sources, depth + 1);
    } else if (is_one_of(name.extension,
                         {".bmp", ".gif", ".tif", ".tiff", ".webp", ".heic", ".avif", ".ppm", ".pgm"})) {
      throw input_error("{} is neither PNG nor JPEG; convert it or remove it", path.string());
    } else {
      sources.unused.push_back(path.string());
    }
  }
  if (sources.train.files.size() == before) sources.unused.push_back(folder.string());
}

// `beside` are the files of data in their folder.
Sources partitioned(const Partitions& partitions, const std::vector<Entry>& beside) {
  if (!beside.empty() || !partitions.others.empty()) {
    throw input_error(
        "{} lies among the partitions of a table, but is no Parquet or Arrow file in one of them; move it",
        beside.empty() ? partitions.others.front().string() : beside.front().name());
  }
  std::map<Role, Entry> examples;
  for (const Entry& file : partitions.files) {
    examples.try_emplace(Name(file).role(), file);
    for (const auto& [key, value] : file.partitions) examples.try_emplace(Name({value}).role(), file);
  }
  for (const Role role : {Role::test, Role::validation}) {
    if (!examples.contains(Role::train) || !examples.contains(role)) continue;
    throw input_error("{} is for training and {} is not; give data.path and data.test a folder each",
                      examples[Role::train].name(), examples[role].name());
  }
  return {{Format::csv, partitions.files}};
}

Sources in_file(const fs::path& file) {
  const Name name({file});
  if (name.extension == ".npz") return among(arrays_in(file));
  if (name.is_image()) return {{.format = Format::images, .files = {{file}}, .folder = file.parent_path()}};
  if (is_one_of(name.extension,
                {".xls", ".xlsx", ".ods", ".orc", ".avro", ".zip", ".tar", ".tgz", ".bz2", ".xz", ".json"})) {
    throw input_error("{} is in a format that is not read; unpack it, or save it as CSV", file.string());
  }
  std::vector<Entry> entries{{file}};
  if (name.format() == Format::arrays) {
    for (const auto& path : list_folder(file.parent_path())) {
      const Name other({path});
      const bool fits = other.format() == Format::arrays && other.role() == name.role();
      if (fits && other.is_labels() && path != file) entries.push_back({path});
    }
  }
  return among(entries);
}

// NOLINTNEXTLINE(misc-no-recursion): max_depth bounds it.
Sources in_folder(const fs::path& folder, int depth) {
  std::map<Role, std::vector<Entry>> folders;
  std::vector<Entry> files;
  std::vector<Entry> guessed;
  std::size_t image_folders = 0;
  bool has_images = false;
  const auto paths = list_folder(folder);
  require_plain_table(folder);
  const auto is_image = [](const fs::path& path) { return Name({path}).is_image(); };
  for (const auto& path : paths) {
    const Name name({path});
    if (name.is_image()) {
      has_images = true;
    } else if (is_folder(path)) {
      folders[name.role()].push_back({path});
      image_folders += image_folders < 2 && std::ranges::any_of(list_folder(path), is_image) ? 1 : 0;
    } else if (name.extension == ".npz") {
      std::ranges::copy(arrays_in(path), std::back_inserter(files));
    } else if (name.format()) {
      files.push_back({path});
    } else if ((name.extension == ".txt" && name.role() != Role::none) || looks_like_libsvm({path})) {
      guessed.push_back({path});
    }
  }
  const Partitions partitions = partitions_among(paths);
  const auto is_for_training = [](const Entry& file) { return Name(file).role() == Role::train && !is_columnar(file); };
  if (!partitions.files.empty() && std::ranges::none_of(files, is_for_training))
    return partitioned(partitions, files.empty() ? guessed : files);
  // CIFAR has a class called "train", so a folder of that name that holds images itself is a class.
  const auto train = folders.find(Role::train);
  const bool is_divided =
      train != folders.end() && std::ranges::none_of(list_folder(train->second.front().path), is_image);
  if (!is_divided && (image_folders > 1 || (files.empty() && (has_images || image_folders > 0)))) {
    Sources sources{{.format = Format::images, .folder = folder}};
    add_images(folder, sources, 0);
    return sources;
  }
  if (!is_divided && !(files.empty() && guessed.empty())) {
    Sources sources = among(files.empty() ? guessed : files);
    require_every_shard(sources.train.files);
    if (sources.test) require_every_shard(sources.test->files);
    std::ranges::transform(partitions.files, std::back_inserter(sources.unused), &Entry::name);
    return sources;
  }
  if (folders.empty() || depth == max_depth) {
    throw input_error("{} holds no data: no IDX, CIFAR, NumPy, CSV, Parquet, Arrow or LIBSVM file, and no images",
                      folder.string());
  }
  if (folders.size() == 1 && folders.begin()->second.size() == 1) {
    return in_folder(folders.begin()->second.front().path, depth + 1);
  }
  const auto read = [depth](const std::vector<Entry>& same, std::vector<std::string>& unused) {
    if (same.size() > 1) throw holds_both(same[0], same[1]);
    Sources inner = in_folder(same.front().path, depth + 1);
    std::ranges::copy(inner.unused, std::back_inserter(unused));
    if (inner.test) unused.push_back(inner.test->files.front().name());
    return inner.train;
  };
  std::vector<std::string> unused;
  std::ranges::transform(files, std::back_inserter(unused), &Entry::name);
  return by_role(folders, read, unused);
}

}  // namespace

Sources find_sources(const fs::path& path) {
  std::error_code error;
  const auto status = fs::status(path, error);
  if (error) {
    const bool packaged = path.string().starts_with("/usr/share/datasets/fashion-mnist");
    throw input_error("cannot read {}: {}{}", path.string(), error.message(),
                      packaged ? "; install the package dataset-fashion-mnist" : "");
  }
  if (fs::is_other(status)) throw input_error("{} can be read only once; save it to a file", path.string());
  return fs::is_directory(status) ? in_folder(path, 0) : in_file(path.has_parent_path() ? path : "." / path);
}

}  // namespace paceline::data

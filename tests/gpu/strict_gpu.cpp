#include "tests/gpu/strict_gpu.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <fstream>
#include <future>
#include <map>
#include <random>
#include <set>
#include <thread>

namespace paceline::test {
namespace {

constexpr std::size_t page_bytes = 4096;
constexpr std::size_t address_bytes = std::size_t{4} << 30;
constexpr std::uint32_t unwritten = 0xFFFFFFFF;

std::string variable(const char* name, const char* otherwise = "") {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

void refuse_if_told(const char* what) {
  if (variable_has("STRICT_GPU_REFUSES", what)) throw running_error("the strict GPU refuses to {}", what);
}

struct Lane {
  std::deque<std::function<void()>> waiting;
  std::uint64_t given = 0;
  std::uint64_t started = 0;
  std::uint64_t done = 0;
};

// A point in a lane.
struct Mark {
  std::shared_ptr<Lane> lane;
  std::uint64_t given = 0;
};

// All of a process's strict GPUs. It is never destroyed, since its thread never ends.
class Machine {
 public:
  static Machine& get() {
    static auto* const machine = new Machine();
    return *machine;
  }

  void note(const std::string& line, bool once = true) {
    const std::scoped_lock lock(mutex_);
    if (!once || noted_.insert(line).second) std::ofstream(variable("STRICT_GPU_LOG"), std::ios::app) << line + "\n";
  }

  // A worker's process has its event loop on the main thread.
  void note_call() {
    if (::gettid() == ::getpid()) note("a call on the main thread");
  }

  bool heeds(const char* wait) {
    note_call();
    note(std::string("waits for ") + wait);
    return variable("STRICT_GPU_IGNORES") != wait;
  }

  std::shared_ptr<Lane> new_lane() {
    const std::scoped_lock lock(mutex_);
    return lanes_.emplace_back(std::make_shared<Lane>());
  }

  void give(Lane& lane, std::function<void()> work) {
    note_call();
    const std::scoped_lock lock(mutex_);
    lane.waiting.push_back(std::move(work));
    ++lane.given;
  }

  Mark end_of(const std::shared_ptr<Lane>& lane) {
    const std::scoped_lock lock(mutex_);
    return {lane, lane->given};
  }

  bool has_passed(const Mark& mark) {
    const std::scoped_lock lock(mutex_);
    return !mark.lane || mark.lane->done >= mark.given;
  }

  // Device's thread only.
  void advance_to(const Mark& mark) {
    for (std::unique_lock lock(mutex_); mark.lane && mark.lane->started < mark.given; ++mark.lane->done) {
      const auto work = std::move(mark.lane->waiting.front());
      mark.lane->waiting.pop_front();
      ++mark.lane->started;
      lock.unlock();
      work();
      lock.lock();
    }
  }

  void wait_for(const Mark& mark) {
    if (has_passed(mark)) return;
    run([&] {
      advance_to(mark);
      for (const auto& lane : lanes()) {
        if (random_() % 8 == 0) advance_to(end_of(lane));
      }
    });
  }

  void wait_for_all() {
    note("a wait for the whole device", false);
    run([this] {
      for (const auto& lane : lanes()) advance_to(end_of(lane));
    });
  }

  void run(const std::function<void()>& work) {
    std::packaged_task<void()> task([&] {
      const auto open = [this](int rights) { check(::mprotect(base_, address_bytes, rights) == 0, "memory opens"); };
      open(PROT_READ | PROT_WRITE);
      work();
      open(PROT_NONE);
    });
    auto outcome = task.get_future();
    {
      const std::scoped_lock lock(mutex_);
      requests_.push_back(std::move(task));
    }
    requested_.notify_one();
    outcome.get();
  }

  // No address is used twice, and none starts a page, which CUDA does not promise either.
  std::shared_ptr<void> allocate(int gpu, std::size_t bytes) {
    const auto taken = (bytes / page_bytes + 2) * page_bytes;
    const std::scoped_lock lock(mutex_);
    if (held_ + taken > capacity_) throw out_of_gpu_memory(gpu, bytes, capacity_ - held_, capacity_);
    check(used_ + taken <= address_bytes, "the strict GPU has addresses left");
    const auto offset = std::exchange(used_, used_ + taken);
    held_ += taken;
    return {base_ + offset + 256, [this, offset, taken](void* /*memory*/) {
              wait_for_all();
              ::fallocate(file_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
                          static_cast<off_t>(taken));
              const std::scoped_lock again(mutex_);
              held_ -= taken;
            }};
  }

  std::shared_ptr<void> pin(std::span<std::byte> memory, std::shared_ptr<void> owner) {
    const std::scoped_lock lock(mutex_);
    check(pinned_.emplace(memory.data(), memory.size()).second, "memory is pinned once");
    return {memory.data(), [this, owner](const void* start) {
              wait_for_all();
              const std::scoped_lock again(mutex_);
              pinned_.erase(static_cast<const std::byte*>(start));
            }};
  }

  bool holds(const void* address) const { return address >= base_ && address < base_ + address_bytes; }

  bool is_pinned(std::span<const std::byte> memory) {
    const std::scoped_lock lock(mutex_);
    return std::ranges::any_of(pinned_, [&](const auto& pinned) {
      return pinned.first <= memory.data() && memory.data() + memory.size() <= pinned.first + pinned.second;
    });
  }

  void* window(const std::byte* pages, std::size_t bytes, bool is_written) {
    void* view = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, is_written ? MAP_SHARED | MAP_ANONYMOUS : MAP_SHARED,
                        is_written ? -1 : file_, is_written ? 0 : pages - base_);
    check(view != MAP_FAILED, "the card is given whole pages");
    if (!is_written) return view;
    const std::span words(static_cast<std::uint32_t*>(view), bytes / sizeof(std::uint32_t));
    std::ranges::fill(words, unwritten);
    const std::scoped_lock lock(mutex_);
    landings_.emplace(base_ + (pages - base_), words);
    return view;
  }

  // Device's thread only. The card may be writing other words meanwhile.
  void land_writes() {
    const std::scoped_lock lock(mutex_);
    for (const auto& [pages, words] : landings_) {
      for (std::size_t at = 0; at < words.size(); ++at) {
        if (words[at] == unwritten) continue;
        auto word = words[at];
        std::memcpy(pages + at * sizeof word, &word, sizeof word);
        // An emulated processor copies byte by byte, so a word whose last byte is unwritten may be under way.
        if (word >> 24 != unwritten >> 24) std::atomic_ref(words[at]).compare_exchange_strong(word, unwritten);
      }
    }
  }

  [[nodiscard]] int file() const { return file_; }

 private:
  Machine() {
    check(::ftruncate(file_, address_bytes) == 0, "the strict GPU has memory");
    base_ = static_cast<std::byte*>(::mmap(nullptr, address_bytes, PROT_NONE, MAP_SHARED, file_, 0));
    std::thread([this] { serve(); }).detach();
  }

  [[noreturn]] void serve() {
    while (true) {
      std::unique_lock lock(mutex_);
      requested_.wait(lock, [this] { return !requests_.empty(); });
      auto task = std::move(requests_.front());
      requests_.pop_front();
      lock.unlock();
      task();
    }
  }

  std::vector<std::shared_ptr<Lane>> lanes() {
    const std::scoped_lock lock(mutex_);
    return lanes_;
  }

  std::mutex mutex_;
  std::condition_variable requested_;
  std::deque<std::packaged_task<void()>> requests_;
  std::vector<std::shared_ptr<Lane>> lanes_;
  std::mt19937 random_{1};
  std::set<std::string> noted_;
  int file_ = ::memfd_create("strict-gpu", MFD_CLOEXEC);
  std::byte* base_ = nullptr;
  std::size_t capacity_ = std::stoul(variable("STRICT_GPU_MIB", "2048")) << 20;
  std::size_t used_ = 0;
  std::size_t held_ = 0;
  std::map<const std::byte*, std::size_t> pinned_;
  std::map<std::byte*, std::span<std::uint32_t>> landings_;
};

struct StrictEvent final : Event {
  bool has_fired() override { return Machine::get().has_passed(mark); }
  void wait(const char* what) override {
    if (Machine::get().heeds(what)) Machine::get().wait_for(mark);
  }

  Mark mark;
};

class StrictStream final : public Stream, public StrictQueue {
 public:
  explicit StrictStream(std::shared_ptr<Lane> its) : lane(std::move(its)) {}

  void* handle() override { return static_cast<StrictQueue*>(this); }
  void give(std::function<void()> work) override { machine_.give(*lane, std::move(work)); }
  void run_on_device(const std::function<void()>& work) override { machine_.run(work); }

  void copy(std::span<std::byte> to, std::span<const std::byte> from) override {
    check(to.size() == from.size(), "a copy's sides have one size");
    for (const auto side : {std::span<const std::byte>(to), from}) {
      if (!side.empty() && !machine_.holds(side.data()) && !machine_.is_pinned(side)) machine_.note("an unpinned copy");
    }
    give([to, from] { std::ranges::copy(from, to.begin()); });
  }

  void run(std::size_t count, const kernels::Kernel& kernel) override {
    give([count, kernel] { kernels::run_on_host(count, kernel); });
  }

  void record(Event& event) override { static_cast<StrictEvent&>(event).mark = machine_.end_of(lane); }

  void follow(Event& event, const char* what) override {
    if (machine_.heeds(what)) give([mark = static_cast<StrictEvent&>(event).mark] { Machine::get().advance_to(mark); });
  }

  void wait(const char* what) override {
    if (machine_.heeds(what)) machine_.wait_for(machine_.end_of(lane));
  }

  const std::shared_ptr<Lane> lane;

 private:
  Machine& machine_ = Machine::get();
};

class StrictDevice final : public GpuDevice {
 public:
  explicit StrictDevice(int index) : index_(index) {}

 private:
  void select() override {}
  std::unique_ptr<Event> make_event() override { return std::make_unique<StrictEvent>(); }
  std::unique_ptr<Stream> make_stream() override { return std::make_unique<StrictStream>(machine_.new_lane()); }

  std::unique_ptr<Stream> borrow_stream(void* handle) override {
    static const auto default_lane = machine_.new_lane();
    const auto* owner = static_cast<StrictStream*>(static_cast<StrictQueue*>(handle));
    return std::make_unique<StrictStream>(owner != nullptr ? owner->lane : default_lane);
  }

  std::shared_ptr<void> pin(std::span<std::byte> memory) override {
    refuse_if_told("pin");
    machine_.note_call();
    return machine_.pin(memory, nullptr);
  }

  void open_to_rdma(std::span<std::byte> /*pages*/) override { refuse_if_told("rdma"); }

  int export_dma_buf(std::span<std::byte> /*pages*/) override {
    refuse_if_told("export");
    return ::fcntl(machine_.file(), F_DUPFD_CLOEXEC, 0);
  }

  void wait_for_rdma_writes(const char* what) override {
    if (machine_.heeds(what)) machine_.run([this] { machine_.land_writes(); });
  }

  std::shared_ptr<void> allocate_bytes(std::size_t bytes, Side side) override {
    machine_.note_call();
    if (side == Side::device) return machine_.allocate(index_, bytes);
    const auto array = cpu_device()->allocate<std::byte>(bytes);
    return machine_.pin(array.span(), array.memory);
  }

  int index_;
  Machine& machine_ = Machine::get();
};

class StrictGpus final : public Gpus {
  // Named for the log's place, so that tests which run side by side do not claim each other's.
  std::vector<GpuInfo> list() override {
    std::vector<GpuInfo> all(std::stoul(variable("STRICT_GPU_COUNT", "1")));
    const auto host = std::hash<std::string>()(variable("STRICT_GPU_LOG"));
    for (std::size_t index = 0; index < all.size(); ++index) {
      all[index] = {"strict", fmt::format("{}-{}", host, index), fmt::format("0000:{:02x}:00.0", 0x3b + index)};
    }
    return all;
  }

  std::shared_ptr<GpuDevice> open(int index) override {
    if (index < 0 || index >= std::ssize(list())) throw input_error("there is no GPU {}", index);
    refuse_if_told(fmt::format("open {}", index).c_str());
    return std::make_shared<StrictDevice>(index);
  }
};

}  // namespace

void* strict_window(const void* pages, std::size_t bytes, bool is_written) {
  Machine& machine = Machine::get();
  return machine.holds(pages) ? machine.window(static_cast<const std::byte*>(pages), bytes, is_written) : nullptr;
}

bool is_strict_memory(const void* address) { return Machine::get().holds(address); }

bool is_strict_dma_buf(int descriptor) {
  struct stat theirs{};
  struct stat ours{};
  return ::fstat(descriptor, &theirs) == 0 && ::fstat(Machine::get().file(), &ours) == 0 &&
         theirs.st_ino == ours.st_ino;
}

bool variable_has(const char* name, std::string_view word) { return variable(name).find(word) != std::string::npos; }

}  // namespace paceline::test

extern "C" paceline::Gpus* paceline_gpus_2() {
  static paceline::test::StrictGpus gpus;
  return &gpus;
}

#include "tests/transport/fake_verbs.hpp"

#include <algorithm>
#include <cstring>

#include <boost/asio/post.hpp>
#include <gtest/gtest.h>

namespace paceline::test {

using verbs::Request;
using Access = verbs::Domain::Access;

namespace {

void open_pipe(File& in, File& out) {
  std::array<int, 2> ends{};
  check(::pipe2(ends.data(), O_NONBLOCK) == 0, "a pipe can be made");
  in = File(ends[0]);
  out = File(ends[1]);
}

bool drain(const File& pipe) {
  std::array<char, 64> bytes{};
  return ::read(pipe.get(), bytes.data(), bytes.size()) > 0;
}

void ring(const File& pipe) { check(::write(pipe.get(), "!", 1) == 1, "a pipe takes a byte"); }

}  // namespace

struct FakeFabric::Registered final : verbs::Region {
  explicit Registered(std::shared_ptr<FakeFabric> owner) : fabric(std::move(owner)) {}
  Registered(const Registered&) = delete;
  Registered& operator=(const Registered&) = delete;
  ~Registered() override {
    EXPECT_FALSE(fabric->may_touch(fabric->regions_[local_key].span)) << "deregistered under a request";
    fabric->regions_.erase(local_key);
  }

  std::shared_ptr<FakeFabric> fabric;
};

class FakeFabric::Pair final : public verbs::QueuePair, private verbs::Domain {
 public:
  Pair(std::shared_ptr<FakeFabric> fabric, std::size_t index)
      : fabric_(std::move(fabric)), index_(index), side_(fabric_->sides_[index]) {
    side_ = {.pair = this};
    open_pipe(side_.events_in, side_.events_out);
  }
  Pair(const Pair&) = delete;
  Pair& operator=(const Pair&) = delete;
  ~Pair() override {
    side_.pair = nullptr;
    side_.to_run.clear();
    side_.receives.clear();
  }

  verbs::Domain& domain() override { return *this; }
  [[nodiscard]] std::string port_name() const override { return fmt::format("fake{}:1", index_); }
  [[nodiscard]] std::size_t max_message_bytes() const override { return fabric_->settings_.max_message_bytes; }
  [[nodiscard]] std::size_t max_inline_bytes() const override { return fabric_->settings_.max_inline_bytes; }

  void post_sends(std::span<const Request> chain) override {
    boost::asio::post(fabric_->loop_, [fabric = fabric_, index = index_] {
      if (!fabric->runs_only_before_arming && !fabric->runs_nothing) fabric->run(index);
    });
    ++fabric_->doorbells;
    for (const Request& request : chain) {
      if (fabric_->posts_left == 0) throw Error("the card refused a request");
      --fabric_->posts_left;
      ++fabric_->requests_posted;
      fabric_->requests_signalled += request.signalled ? 1 : 0;
      EXPECT_LT(side_.slots.size(), verbs::send_depth) << "the send queue overflowed";
      EXPECT_TRUE(index_ == 0 || side_.has_received) << "the side that accepted sent first";
      EXPECT_TRUE(fabric_->covers(request.local_key, index_, request.memory, Access::source));
      EXPECT_LE(request.memory.size(), request.inlined ? max_inline_bytes() : max_message_bytes());
      EXPECT_FALSE(request.memory.empty());
      side_.slots.push_back(request.id);
      side_.to_run.push_back(request);
    }
  }

  void post_receive(const Request& request) override {
    EXPECT_LT(side_.receives.size(), verbs::receive_depth);
    EXPECT_TRUE(fabric_->covers(request.local_key, index_, request.memory, Access::local_write));
    side_.receives.push_back(request);
  }

  std::size_t poll(std::span<verbs::Completion> completions) override {
    std::size_t count = 0;
    for (; count < completions.size() && !side_.completions.empty(); side_.completions.pop_front()) {
      const auto& [completion, of_send] = side_.completions.front();
      completions[count++] = completion;
      while (of_send && !side_.slots.empty() && side_.slots.front() <= completion.id) side_.slots.pop_front();
    }
    return count;
  }

  void arm() override {
    if (fabric_->runs_only_before_arming) {
      const auto before = side_.completions.size();
      fabric_->run(index_);
      fabric_->events_missed += side_.completions.size() - before;
    }
    side_.armed = true;
  }

  [[nodiscard]] int event_descriptor() const override { return side_.events_in.get(); }

  bool take_events() override { return drain(side_.events_in); }

  [[nodiscard]] int fault_descriptor() const override { return fabric_->faults_in_.get(); }

  void take_faults() override {
    if (!drain(fabric_->faults_in_)) return;
    for (const Side& side : fabric_->sides_) {
      if (side.pair != nullptr) side.pair->on_fault(fabric_->fault_);
    }
  }

 private:
  std::shared_ptr<verbs::Region> register_memory(std::span<std::byte> memory, Access access) override {
    if (memory.size() > fabric_->registrable_bytes) throw Error("past the locked-memory limit");
    auto region = std::make_shared<Registered>(fabric_);
    region->local_key = std::exchange(fabric_->next_key_, fabric_->next_key_ + 2);
    region->remote_key = region->local_key + 1;
    fabric_->regions_[region->local_key] = {index_, memory, access};
    ++fabric_->registrations;
    return region;
  }

  std::shared_ptr<verbs::Region> register_dma_buf(int /*descriptor*/, std::span<std::byte> memory,
                                                  Access access) override {
    return register_memory(memory, access);
  }

  std::shared_ptr<FakeFabric> fabric_;
  std::size_t index_;
  Side& side_;
};

FakeFabric::FakeFabric(boost::asio::io_context& loop, Settings settings) : loop_(loop), settings_(settings) {
  open_pipe(faults_in_, faults_out_);
}

void FakeFabric::raise_fault(std::string what_happened) {
  fault_ = std::move(what_happened);
  ring(faults_out_);
}

std::unique_ptr<verbs::QueuePair> FakeFabric::queue_pair(std::size_t side) {
  return std::make_unique<Pair>(shared_from_this(), side);
}

bool FakeFabric::covers(std::uint32_t key, std::size_t side, std::span<const std::byte> memory, Access least) const {
  const auto found = regions_.find(key);
  if (found == regions_.end()) return false;
  const Memory& region = found->second;
  return region.side == side && region.access >= least && memory.data() >= region.span.data() &&
         memory.data() + memory.size() <= region.span.data() + region.span.size();
}

bool FakeFabric::may_touch(std::span<const std::byte> memory) const {
  const auto overlaps = [&](const Request& request) {
    return request.memory.data() < memory.data() + memory.size() &&
           memory.data() < request.memory.data() + request.memory.size();
  };
  return std::ranges::any_of(sides_, [&](const Side& side) {
    return std::ranges::any_of(side.to_run, overlaps) || std::ranges::any_of(side.receives, overlaps);
  });
}

std::size_t FakeFabric::remotely_writable_bytes() const {
  std::size_t bytes = 0;
  for (const auto& [key, region] : regions_) bytes += region.access == Access::remote_write ? region.span.size() : 0;
  return bytes;
}

void FakeFabric::run(std::size_t side) {
  for (auto& queue = sides_[side].to_run; !queue.empty(); queue.pop_front()) {
    const char* failure = execute(side, queue.front());
    if (failure != nullptr || queue.front().signalled)
      complete(side, {.id = queue.front().id, .failure = failure}, true);
  }
}

const char* FakeFabric::execute(std::size_t side, const Request& request) {
  Side& peer = sides_[1 - side];
  if (successes_left == 0 || peer.pair == nullptr) return "transport retry counter exceeded";
  --successes_left;
  if (request.kind == Request::Kind::write) {
    auto* target = reinterpret_cast<std::byte*>(request.remote_address);  // NOLINT(performance-no-int-to-ptr)
    if (!covers(request.remote_key - 1, 1 - side, {target, request.memory.size()}, Access::remote_write)) {
      return "remote access error";
    }
    if (!loses_writes) std::memcpy(target, request.memory.data(), request.memory.size());
    return nullptr;
  }
  if (peer.receives.empty() || peer.receives.front().memory.size() < request.memory.size()) {
    ADD_FAILURE() << "a send found no receive that fits";
    return "RNR retry counter exceeded";
  }
  std::memcpy(peer.receives.front().memory.data(), request.memory.data(), request.memory.size());
  complete(1 - side, {.id = peer.receives.front().id, .bytes = static_cast<std::uint32_t>(request.memory.size())},
           false);
  peer.receives.pop_front();
  peer.has_received = true;
  return nullptr;
}

void FakeFabric::complete(std::size_t side, verbs::Completion completion, bool of_send) {
  Side& owner = sides_[side];
  EXPECT_LT(owner.completions.size(), verbs::completion_depth) << "the completion queue overran";
  owner.completions.emplace_back(completion, of_send);
  if (std::exchange(owner.armed, false)) ring(owner.events_out);
}

}  // namespace paceline::test

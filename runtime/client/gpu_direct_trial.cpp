#include "runtime/client/gpu_direct_trial.hpp"

#include <xxhash.h>

#include <algorithm>
#include <random>

namespace paceline {
namespace {

constexpr std::uint32_t read_seed = 1;
constexpr std::uint32_t write_seed = 2;

std::vector<std::byte> pattern(std::uint32_t seed) {
  std::vector<std::byte> result(GpuDirectTrial::bytes);
  std::ranges::generate(result,
                        [random = std::minstd_rand(seed)]() mutable { return static_cast<std::byte>(random()); });
  return result;
}

void require_pattern(std::span<const std::byte> found, std::uint32_t seed, std::string_view transfer) {
  const auto checksum = [](std::span<const std::byte> data) { return XXH3_64bits(data.data(), data.size()); };
  if (checksum(found) == checksum(pattern(seed))) return;
  throw running_error("what the card {} the GPU has a wrong checksum; look at the IOMMU and at PCIe's ACS", transfer);
}

// One end of the link, which puts once and is put to once.
struct TrialEnd final : Receiver, Done {
  explicit TrialEnd(Role& its_role) : role(its_role) {}

  void on_message(const Header& /*header*/, Lease /*lease*/) override {
    has_received = true;
    role.notify();
  }
  void on_failure(const Error& error) override {
    failure = error;
    role.notify();
  }
  void on_done(bool /*sent*/) override {}

  Role& role;
  std::shared_ptr<Link> link;
  bool has_received = false;
  std::optional<Error> failure;
};

// A role's own deadlines fail its job.
awaitable<void> within_silence(Role& role, std::function<bool()> is_done, const char* complaint) {
  const auto deadline = role.uptime() + role.options().timeouts.silence;
  co_await role.until([&] { return is_done() || role.uptime() > deadline; });
  if (!is_done()) throw running_error("{}", complaint);
}

awaitable<void> connect_ends(TrialEnd& one, TrialEnd& other, Network& network) {
  const Address any_port{.host = "127.0.0.1"};
  const auto listener = network.listen(any_port, Transport::rdma, [&other](std::shared_ptr<Link> link) {
    if (other.link) return;
    other.link = std::move(link);
    other.link->start(other);
    other.role.notify();
  });
  one.link = co_await network.connect(listener->address(), Transport::rdma);
  one.link->start(one);
  const std::function<bool()> is_linked = [&other] { return other.link != nullptr; };
  co_await within_silence(one.role, is_linked, "this process cannot reach itself over RDMA");
}

}  // namespace

GpuDirectTrial::GpuDirectTrial(std::shared_ptr<Arena> source, std::shared_ptr<Arena> target)
    : source_(std::move(source)),
      target_(std::move(target)),
      sent_(Arena::allocate(bytes, Sharing::none)),
      received_(Arena::allocate(bytes, Sharing::write)) {
  std::ranges::copy(pattern(write_seed), sent_->span().data);
}

void GpuDirectTrial::fill(Stream& stream) {
  const auto on_host = source_->on_host(source_->span()).view();
  std::ranges::copy(pattern(read_seed), on_host.begin());
  stream.copy(source_->span().view(), on_host);
  stream.wait("the upload for a trial transfer");
}

awaitable<void> GpuDirectTrial::transfer(Role& role, std::string port) {
  NetworkSettings settings{.secret = Secret(Secret::random_text(), "a trial"), .rdma = role.options().rdma};
  settings.rdma.cards = std::move(port);
  const auto network = host_network(role.loop(), settings, {});
  TrialEnd at_gpu(role);
  TrialEnd at_host(role);
  try {
    co_await connect_ends(at_gpu, at_host, *network);
    for (Arena* arena : {source_.get(), target_.get()}) {
      const Reach reach = at_gpu.link->reach(*arena);
      if (reach.path == DevicePath::staging) throw running_error("{}", reach.why);
    }
    const RemoteSpan in_gpu = at_gpu.link->expose(target_->span());
    const RemoteSpan in_host = at_host.link->expose(received_->span());
    at_gpu.link->put({}, source_->span(), in_host, at_gpu);
    at_host.link->put({}, sent_->span(), in_gpu, at_host);
    const std::function<bool()> is_over = [&] {
      return (at_gpu.has_received && at_host.has_received) || at_gpu.failure || at_host.failure;
    };
    co_await within_silence(role, is_over, "it did not end");
    failure_ = at_gpu.failure ? at_gpu.failure : at_host.failure;
  } catch (const Error& error) {
    failure_ = error;
  }
  for (TrialEnd* end : {&at_gpu, &at_host}) {
    if (!end->link) continue;
    if (failure_) end->link->fail(*failure_);
    co_await end->link->close();
  }
  has_transferred_ = true;
  role.notify();
}

void GpuDirectTrial::verify(GpuDevice& device, Stream& stream) {
  if (failure_) throw Error(*failure_);
  require_pattern(received_->span().view(), read_seed, "read from");
  const auto on_host = target_->on_host(target_->span()).view();
  device.wait_for_rdma_writes("the write of a trial transfer");
  stream.copy(on_host, target_->span().view());
  stream.wait("the download after a trial transfer");
  require_pattern(on_host, write_seed, "wrote to");
}

}  // namespace paceline

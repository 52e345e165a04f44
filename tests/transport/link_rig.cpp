#include "tests/transport/link_rig.hpp"

#include <sys/socket.h>

#include <algorithm>

#include <boost/asio/co_spawn.hpp>

#include "transport/verbs/verbs_link.hpp"

namespace paceline::test {
namespace {

constexpr Lane echo_lane = 99;

awaitable<void> close_end(End& end) {
  co_await end.link->close();
  end.closed = true;
}

awaitable<void> connect_end(Network& network, Address address, Transport transport, End& end, std::string& failure) {
  try {
    end.link = co_await network.connect(address, transport);
  } catch (const Error& error) {
    failure = error.what();
  }
}

}  // namespace

void End::on_message(const Header& header, Lease lease) {
  EXPECT_FALSE(failure.has_value() || closed) << "a message came after the end";
  messages.push_back({header.lane, header.as<std::uint64_t>(), {lease.bytes().begin(), lease.bytes().end()}});
  if (holds_leases) messages.back().lease = std::move(lease);
  if (after_message) after_message();
}

void End::on_failure(const Error& error) {
  EXPECT_FALSE(failure.has_value()) << "failed twice";
  EXPECT_TRUE(all_done()) << "the failure came before a Done";
  failure = error.what();
}

Transfer& End::lend(Lane lane, std::uint64_t tag, LocalSpan payload) {
  Transfer& transfer = transfers.emplace_back();
  link->lend(Header::of(lane, tag), payload, transfer);
  EXPECT_FALSE(transfer.sent.has_value()) << "Done was called from inside lend";
  return transfer;
}

Transfer& End::put(std::uint64_t tag, LocalSpan payload, RemoteSpan target) {
  Transfer& transfer = transfers.emplace_back();
  link->put(Header::of(1, tag), payload, target, transfer);
  return transfer;
}

bool End::all_done() const {
  return std::ranges::all_of(transfers, [](const Transfer& transfer) { return transfer.sent.has_value(); });
}

std::string LinkRig::dial(Transport connecting, Transport listening) {
  const auto listener = network_b->listen({"127.0.0.1"}, listening, [this](auto link) { b.link = std::move(link); });
  std::string failure;
  spawn(connect_end(*network_a, listener->address(), connecting, a, failure));
  run_until([&] { return (a.link && b.link) || !failure.empty(); });
  return failure;
}

void LinkRig::connect_fake(FakeFabric::Settings settings) {
  fabric = std::make_shared<FakeFabric>(loop, settings);
  std::array<int, 2> sockets{};
  ASSERT_EQ(::socketpair(AF_UNIX, SOCK_STREAM, 0, sockets.data()), 0);
  a.link = make_verbs_link(loop, fabric->queue_pair(0), File(sockets[0]), true, {Transport::rdma});
  b.link = make_verbs_link(loop, fabric->queue_pair(1), File(sockets[1]), false, {Transport::rdma});
}

void LinkRig::start() {
  b.link->start(b);
  a.link->start(a);
}

void LinkRig::TearDown() {
  for (End* end : {&a, &b}) {
    if (!end->link) continue;
    end->link->fail(Error("the test is over"));
    begin_close(*end);
    run_until([end] { return end->closed; });
  }
  loop.restart();
  loop.run_for(std::chrono::seconds(30));
  EXPECT_TRUE(loop.stopped()) << "a closed link left work on the loop";
  a = {};
  b = {};
  arenas.clear();
}

void LinkRig::run_until(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  while (!condition()) {
    loop.restart();
    ASSERT_GT(loop.run_one_until(deadline), 0U)
        << "stuck; a: " << a.failure.value_or("") << " b: " << b.failure.value_or("");
  }
}

void LinkRig::round_trip() {
  for (const auto& [from, to] : {std::pair{&a, &b}, std::pair{&b, &a}}) {
    Transfer& transfer = from->transfers.emplace_back();
    from->link->put(Header::of(echo_lane, 0), {}, {}, transfer);
    auto& messages = to->messages;
    run_until([&] { return std::ranges::count(messages, echo_lane, &End::Message::lane) > 0; });
    std::erase_if(messages, [](const End::Message& message) { return message.lane == echo_lane; });
  }
}

void LinkRig::begin_close(End& end) { spawn(close_end(end)); }

void LinkRig::spawn(awaitable<void> work) {
  boost::asio::co_spawn(loop, std::move(work), [](const std::exception_ptr& failure) {
    if (failure) std::rethrow_exception(failure);
  });
}

LocalSpan LinkRig::patterned(std::size_t bytes, Sharing sharing, unsigned seed) {
  const LocalSpan span = arenas.emplace_back(Arena::allocate(bytes, sharing))->span();
  for (std::size_t at = 0; at < bytes; ++at) span.data[at] = static_cast<std::byte>(at % 251 + at / 251 + seed);
  return span;
}

std::vector<std::byte> copy_of(LocalSpan span) { return {span.data, span.data + span.bytes}; }

std::string why_no_rdma() {
  try {
    (void)require_transport(Transport::rdma);
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace paceline::test

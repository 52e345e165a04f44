// A Communicator on real threads and links, for the sanitizers and for RDMA. tests/python/ has most of its cases.

#include "runtime/communicator/communicator.hpp"

#include <barrier>
#include <numeric>

#include <boost/asio/co_spawn.hpp>

#include "runtime/communicator/progress_engine.hpp"
#include "tests/support/expect_error.hpp"

namespace paceline::communication {
namespace {

using Kind = Request::Kind;
using testing::HasSubstr;

constexpr std::uint32_t rank_count = 5;
constexpr std::chrono::minutes test_patience{5};

ByteSpan bytes_of(std::vector<std::int32_t>& values) { return std::as_writable_bytes(std::span(values)); }

std::vector<std::int32_t> counting_from(std::int32_t first, std::size_t count) {
  std::vector<std::int32_t> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

class TestRank {
 public:
  struct Pending : Request {
    ProgressEngine::Flag is_done = false;
  };

  void run(awaitable<void> work) {
    ProgressEngine::Flag is_done = false;
    engine_.begin([&] {
      boost::asio::co_spawn(engine_.context(), std::move(work), [&](const std::exception_ptr& failure) {
        EXPECT_FALSE(failure);
        engine_.finish(is_done);
      });
    });
    ASSERT_TRUE(engine_.wait(is_done, test_patience));
  }

  awaitable<void> open(std::uint32_t rank, std::size_t size) {
    const char* rdma_address = std::getenv("RDMA_ADDR");
    Options options{.rank = rank, .secret = "the secret of the tests"};
    options.transport = rdma_address != nullptr ? Transport::rdma : Transport::automatic;
    options.address = rdma_address != nullptr ? rdma_address : "";
    std::vector<std::uint32_t> ranks(size);
    std::iota(ranks.begin(), ranks.end(), 0);
    const Environment environment = co_await host_environment(options);
    communicator = co_await Communicator::open(environment, options, ranks);
  }

  std::shared_ptr<Pending> start(const Request& call) {
    auto request = std::make_shared<Pending>();
    static_cast<Request&>(*request) = call;
    request->type = kernels::DataType::i32;
    request->on_done = [this, &is_done = request->is_done](Request& /*done*/) { engine_.finish(is_done); };
    engine_.begin([this, request] { communicator->submit(request); });
    engine_.poll();
    return request;
  }

  /// Returns its error.
  std::string finish(const std::shared_ptr<Pending>& request) {
    EXPECT_TRUE(engine_.wait(request->is_done, test_patience));
    return request->error.value_or(Error("")).what();
  }

 private:
  ProgressEngine engine_;

 public:
  std::shared_ptr<Communicator> communicator;
};

void on_all_ranks(const std::function<void(TestRank&, std::uint32_t)>& work,
                  const std::vector<std::string>& hosts = std::vector<std::string>(rank_count)) {
  std::vector<TestRank> ranks(hosts.size());
  std::vector<std::vector<std::string>> addresses(hosts.size());
  std::barrier all(std::ssize(hosts));
  std::vector<std::jthread> threads;
  threads.reserve(hosts.size());
  for (std::uint32_t rank = 0; rank < hosts.size(); ++rank) {
    threads.emplace_back([&, rank] {
      TestRank& own = ranks[rank];
      own.run(own.open(rank, hosts.size()));
      own.communicator->set_hosts(hosts);
      addresses[rank] = {own.communicator->address()};
      all.arrive_and_wait();
      own.run(own.communicator->dial_lower_ranks(addresses));
      all.arrive_and_wait();
      own.run(own.communicator->await_higher_ranks());
      work(own, rank);
      own.run(own.communicator->close());
    });
  }
}

TEST(Communicator, RunsQueuedCollectivesBesideMessages) {
  on_all_ranks([](TestRank& own, std::uint32_t rank) {
    const auto number = static_cast<std::int32_t>(rank);
    for (const std::size_t count : {0UL, 3UL, 2001UL, 400'003UL}) {
      auto summed = counting_from(number, count);
      auto rooted = summed;
      auto shared = summed;
      auto sent = summed;
      auto received = summed;
      const std::array requests{
          own.start({.kind = Kind::all_reduce, .outputs = {bytes_of(summed)}}),
          own.start({.kind = Kind::send, .inputs = {bytes_of(sent)}, .root = (rank + 1) % rank_count}),
          own.start({.kind = Kind::reduce, .outputs = {bytes_of(rooted)}, .root = 3, .op = kernels::ReduceOp::max}),
          own.start({.kind = Kind::receive, .outputs = {bytes_of(received)}, .root = Request::any_rank}),
          own.start({.kind = Kind::broadcast, .outputs = {bytes_of(shared)}, .root = 2})};
      for (const auto& request : requests) EXPECT_EQ(own.finish(request), "");

      auto sums = counting_from(0, count);
      for (auto& sum : sums) sum = 5 * sum + 10;
      EXPECT_TRUE(summed == sums);
      EXPECT_TRUE(rooted == counting_from(rank == 3 ? 4 : number, count));
      EXPECT_TRUE(shared == counting_from(2, count));
      EXPECT_TRUE(received == counting_from((number + 4) % 5, count));
    }
  });
}

TEST(Communicator, FreesARequestsMemoryBeforeItFailsIt) {
  on_all_ranks([](TestRank& own, std::uint32_t rank) {
    auto values = counting_from(0, 400'003);
    const bool differs = rank == 4;
    const auto request = own.start({.kind = Kind::all_reduce,
                                    .call = differs ? "this" : "that",
                                    .signature = differs ? 1U : 2U,
                                    .outputs = {bytes_of(values)}});
    EXPECT_THAT(own.finish(request), HasSubstr("calls that where rank 4 calls this"));
  });
}

const std::vector<std::string> two_by_three{"a", "b", "b", "a", "a", "b"};
const std::vector<std::string> three_by_two{"a", "b", "c", "c", "a", "b"};

TEST(Stages, ReduceAsOneStageDoes) {
  const auto work = [](TestRank& own, std::uint32_t rank) {
    const auto number = static_cast<std::int32_t>(rank);
    for (const std::size_t count : {8193UL, 400'003UL}) {
      auto summed = counting_from(number, count);
      auto rooted = summed;
      auto averaged = counting_from(number % 2, count);
      std::vector<std::vector<std::int32_t>> parts;
      std::vector<ByteSpan> inputs;
      parts.reserve(6);
      for (std::int32_t to = 0; to < 6; ++to)
        parts.push_back(counting_from(number + 10 * to, to == 2 ? 0 : count + to));
      std::ranges::transform(parts, std::back_inserter(inputs), bytes_of);
      const std::array requests{
          own.start({.kind = Kind::all_reduce, .outputs = {bytes_of(summed)}}),
          own.start({.kind = Kind::reduce, .outputs = {bytes_of(rooted)}, .root = 4, .op = kernels::ReduceOp::max}),
          own.start({.kind = Kind::all_reduce, .outputs = {bytes_of(averaged)}, .op = kernels::ReduceOp::mean}),
          own.start({.kind = Kind::reduce_scatter, .inputs = inputs, .outputs = {inputs[rank]}})};
      for (const auto& request : requests) EXPECT_EQ(own.finish(request), "");

      const auto sums_from = [](std::int32_t first, std::size_t size) {
        auto sums = counting_from(first, size);
        for (auto& sum : sums) sum = 6 * sum + 15;
        return sums;
      };
      EXPECT_TRUE(summed == sums_from(0, count));
      EXPECT_TRUE(rooted == counting_from(rank == 4 ? 5 : number, count));
      EXPECT_TRUE(averaged == counting_from(0, count));
      EXPECT_TRUE(parts[rank] == sums_from(10 * number, rank == 2 ? 0 : count + rank));
    }
  };
  on_all_ranks(work, two_by_three);
  on_all_ranks(work, three_by_two);
}

TEST(Stages, ShowThatAWholeHostHasMadeAnotherCall) {
  const auto work = [](TestRank& own, std::uint32_t rank) {
    auto values = counting_from(0, 400'003);
    const bool differs = two_by_three[rank] == "b";
    const auto request = own.start({.kind = differs ? Kind::broadcast : Kind::all_reduce,
                                    .call = differs ? "this" : "that",
                                    .signature = differs ? 1U : 2U,
                                    .outputs = {bytes_of(values)}});
    EXPECT_THAT(own.finish(request), AllOf(HasSubstr("calls that"), HasSubstr("calls this")));
  };
  on_all_ranks(work, two_by_three);
}

TEST(Stages, AreNotForWhatAHostsResultWouldSpoil) {
  using enum kernels::DataType;
  using enum kernels::ReduceOp;
  const auto count = [](kernels::DataType type, kernels::ReduceOp op) {
    std::vector<std::byte> values(1 << 20);
    std::vector<std::byte> scratch;
    const Request request{.kind = Kind::all_reduce, .outputs = {values}, .type = type, .op = op};
    return stages_of(request, 0, grid_of(two_by_three), scratch).size();
  };
  EXPECT_THAT((std::array{count(f32, sum), count(bf16, sum), count(f16, mean), count(i32, sum)}), testing::Each(3));
  EXPECT_THAT((std::array{count(f16, sum), count(f16, product), count(i32, mean)}), testing::Each(0));
}

TEST(Stages, NeedHostsOfOneSize) {
  EXPECT_EQ(grid_of(three_by_two), (HostGrid{{0, 4}, {1, 5}, {2, 3}}));
  EXPECT_EQ(grid_of({"a", "a", "b", "b", "b"}), HostGrid());
  EXPECT_EQ(grid_of({"a", "a"}), HostGrid());
  EXPECT_EQ(grid_of({"a", "b"}), HostGrid());
}

}  // namespace
}  // namespace paceline::communication

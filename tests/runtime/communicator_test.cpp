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

  awaitable<void> open(std::uint32_t rank) {
    const char* rdma_address = std::getenv("RDMA_ADDR");
    Options options{.rank = rank, .secret = "the secret of the tests"};
    options.transport = rdma_address != nullptr ? Transport::rdma : Transport::automatic;
    options.address = rdma_address != nullptr ? rdma_address : "";
    std::vector<std::uint32_t> ranks(rank_count);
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

void on_all_ranks(const std::function<void(TestRank&, std::uint32_t)>& work) {
  std::array<TestRank, rank_count> ranks;
  std::vector<std::vector<std::string>> addresses(rank_count);
  std::barrier all(rank_count);
  std::vector<std::jthread> threads;
  threads.reserve(rank_count);
  for (std::uint32_t rank = 0; rank < rank_count; ++rank) {
    threads.emplace_back([&, rank] {
      TestRank& own = ranks[rank];
      own.run(own.open(rank));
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

}  // namespace
}  // namespace paceline::communication

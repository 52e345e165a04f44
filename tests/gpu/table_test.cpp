// Tables in a GPU's memory, through the public API.

#include <dlfcn.h>

#include <paceline/blocking.hpp>

#include "tests/gpu/gpu_test.hpp"
#include "tests/gpu/strict_gpu.hpp"
#include "tests/runtime/servers.hpp"
#include "tests/runtime/toy_model.hpp"
#include "transport/network.hpp"

namespace paceline::test {
namespace {

// Its one chunk is small enough to travel within a message.
const std::vector<TensorSpec> tiny_tensors{{"a", {5}}};

// A program's side of a table, the same on any device.
class Program {
 public:
  Program(Device& device, blocking::Worker& worker, const char* name, const std::vector<TensorSpec>& tensors,
          Consistency consistency)
      : stream_(device.make_stream()),
        table_(worker.dense(name, tensors, Sgd{.lr = 0.1F, .momentum = 0.5F}, consistency, {},
                            device.name() == "cuda" ? std::optional(Gpu{0, stream_->handle()}) : std::nullopt)),
        tensors_(tensors.size()),
        ramp_(device.allocate<float>(4000)),
        host_(device.allocate<float>(ramp_.count, Device::Side::host)) {
    for (std::size_t at = 0; at < host_.count; ++at) host_.data()[at] = toy_gradient(0, worker.rank(), 0, at);
    copy(*stream_, ramp_.span(), host_.span());
  }

  // The gradient depends on the weights, so a wrong read shows in the end.
  void write(std::size_t tensor) {
    const auto gradient = table_.gradient(tensor);
    stream_->run(gradient.size(), kernels::Relu{table_.weights(tensor).data(), ramp_.data(), gradient.data()});
  }

  void take_each_kind_of_step() {
    auto step = table_.begin(3);
    for (std::size_t tensor = tensors_; tensor-- > 0;) {
      write(tensor);
      if (tensor == 1) step.unused(tensor);
      if (tensor > 1) step.ready(tensor);
    }
    step.finish();
    for (const bool reads : {true, false}) {
      for (std::size_t tensor = 0; tensor < tensors_; ++tensor) write(tensor);
      reads ? table_.push_pull(2) : table_.push(2);
    }
    table_.pull();
  }

  std::vector<float> read(std::size_t tensor) {
    const auto values = host_.span().first(table_.weights(tensor).size());
    copy(*stream_, values, table_.weights(tensor));
    stream_->wait("a test's copy");
    return {values.begin(), values.end()};
  }

  void read_into(Weights& all) {
    for (std::size_t tensor = 0; tensor < tensors_; ++tensor) all.push_back(read(tensor));
  }

  blocking::Table& table() { return table_; }

 private:
  std::unique_ptr<Stream> stream_;
  blocking::Table table_;
  std::size_t tensors_;
  Array<float> ramp_;
  Array<float> host_;
};

struct Outcome {
  Weights seen;
  std::string path;
};

Outcome work(Device& device, Options options, std::uint32_t rank, Consistency consistency) {
  options.rank = rank;
  blocking::Worker worker(options);
  std::array programs{Program(device, worker, "toy", toy_tensors, consistency),
                      Program(device, worker, "tiny", tiny_tensors, consistency)};
  Outcome outcome{.path = programs[0].table().gpu_path()};
  const auto train = [&] {
    for (Program& program : programs) {
      program.take_each_kind_of_step();
      program.read_into(outcome.seen);
    }
  };
  train();
  const Snapshot snapshot = worker.snapshot();
  for (const auto& [name, tensor] : snapshot.tables.at("toy").tensors) {
    outcome.seen.insert(outcome.seen.end(), {tensor.weights, tensor.slots.at("momentum_buffer")});
  }
  train();
  worker.load(snapshot);
  train();
  worker.leave();
  return outcome;
}

// Returns what rank 0 saw.
Outcome run_job(Device& first, Device& second, Transport transport, Consistency consistency) {
  Options options = job_of(2, 2);
  options.transport = transport;
  Servers servers(options);
  auto other = std::async(std::launch::async, work, std::ref(second), servers.options, 1, consistency);
  Outcome outcome = work(first, servers.options, 0, consistency);
  EXPECT_TRUE(other.get().seen == outcome.seen);
  EXPECT_EQ(servers.failure(), "");
  return outcome;
}

class GpuTable : public GpuTest, public testing::WithParamInterface<Transport> {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    const auto absence = error_of([] { return require_transport(GetParam()); });
    if (device && absence != "(no error)") GTEST_SKIP() << absence;
  }
};

TEST_P(GpuTable, GetsTheBitsOfOneOnTheHostThroughStepsSnapshotsAndLoads) {
  const auto cpu = cpu_device();
  for (const auto& consistency : {bsp(), allreduce()}) {
    const Outcome expected = run_job(*cpu, *cpu, Transport::tcp, consistency);
    EXPECT_NE(expected.seen[4], std::vector<float>(2501));
    EXPECT_EQ(expected.path, "");
    const Outcome outcome = run_job(*device, consistency.on_ring ? *cpu : *device, GetParam(), consistency);
    EXPECT_TRUE(outcome.seen == expected.seen);
    if (consistency.on_ring || GetParam() != Transport::rdma) {
      EXPECT_EQ(outcome.path, "staging");
    } else {
      RecordProperty("path", outcome.path);
    }
  }
}

TEST_P(GpuTable, ALayerGoesAndComesBackWhileThePassGoesOn) {
  Options options = job_of(1);
  options.transport = GetParam();
  Servers servers(options);
  blocking::Worker worker(servers.options);
  Program program(*device, worker, "t", {{"first", {2048}, {}, 0}, {"last", {2048}, {}, 1}}, bsp());
  auto step = program.table().begin(1);
  program.write(1);
  step.ready(1);
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (program.read(1) == std::vector<float>(2048)) ASSERT_LT(std::chrono::steady_clock::now(), deadline);
  step.finish();
  worker.leave();
}

TEST_P(GpuTable, ATensorIsOnTheHostTooAfterAStepInAnotherOrder) {
  Options options = job_of(1, 2);
  options.transport = GetParam();
  Servers servers(options);
  blocking::Worker worker(servers.options);
  const std::vector<TensorSpec> tensors{{.name = "both", .shape = {3001}, .is_read_on_host = true}, {"gpu", {2048}}};
  Program program(*device, worker, "t", tensors, bsp());
  const std::vector<std::size_t> order{0, 1};
  program.table().set_push_order(order);
  auto step = program.table().begin(1);
  program.write(0);
  step.ready(0);
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (program.read(0) == std::vector<float>(3001)) ASSERT_LT(std::chrono::steady_clock::now(), deadline);
  program.write(1);
  step.finish();
  EXPECT_THAT(program.table().weights_on_host(0), testing::ElementsAreArray(program.read(0)));
  EXPECT_NE(program.read(1), std::vector<float>(2048));
  EXPECT_THAT(error_of([&] { return program.table().weights_on_host(1); }), HasSubstr("with is_read_on_host"));
  worker.leave();
}

INSTANTIATE_TEST_SUITE_P(On, GpuTable, testing::Values(Transport::tcp, Transport::shm, Transport::rdma),
                         [](const auto& named) { return std::string(to_string(named.param)); });

TEST_F(GpuTest, AGpuThatIsNotThereIsAMistakeThatSpoilsNothing) {
  Servers servers(job_of(1));
  blocking::Worker worker(servers.options);
  const auto declare = [&](int index) { return worker.dense("t", {{"empty", {0}}}, Add{}, bsp(), {}, Gpu{index}); };
  EXPECT_THAT(error_of([&] { return declare(999); }), HasSubstr("there is no GPU 999"));
  declare(0).push_pull(1);
  worker.leave();
  EXPECT_EQ(servers.failure(), "");
}

TEST_F(GpuTest, ALateWorkerMayUseEachTablesMemoryAsSoonAsItIsDeclared) {
  Servers servers(job_of(1));
  blocking::Worker first(servers.options);
  const std::vector<float> initial{1, 2, 3};
  const std::vector<TensorSpec> tensors{{"a", {3}, initial}};
  auto table = first.dense("one", tensors, Add{}, asp());
  (void)first.dense("two", tensors, Add{}, asp());
  auto late = std::async(std::launch::async, [&, options = servers.options]() mutable {
    options.rank = Options::next_rank;
    blocking::Worker worker(options);
    const auto weights = worker.dense("one", tensors, Add{}, asp(), {}, Gpu{}).weights(0);
    (void)worker.dense("two", tensors, Add{}, asp(), {}, Gpu{});
    std::vector<float> values(3);
    const auto stream = device->make_stream();
    copy(*stream, std::span(values), weights);
    stream->wait("a test's copy");
    worker.leave();
    return values;
  });
  while (!table.push_pull(1).cut_due) continue;
  first.cut();
  EXPECT_EQ(late.get(), initial);
  first.leave();
}

// A new thread has no context. If a call left one there, it would also replace that of another GPU.
TEST_F(GpuTest, NoCallChangesTheCurrentGpuOfItsThread) {
  if (gpus().list().front().model == "strict") GTEST_SKIP() << "it needs NVIDIA's driver";
  const auto get_context =
      reinterpret_cast<int (*)(void**)>(::dlsym(::dlopen("libcuda.so.1", RTLD_NOW), "cuCtxGetCurrent"));
  const auto current = [get_context] {
    void* context = nullptr;
    EXPECT_EQ(get_context(&context), 0);
    return context;
  };
  const auto use_gpu = [] {
    const auto gpu = gpus().open(static_cast<int>(gpus().list().size()) - 1);
    const auto values = gpu->allocate<float>(5);
    const auto stream = gpu->make_stream();
    const auto event = gpu->make_event();
    stream->run(values.count, kernels::Fill{values.data(), 1});
    stream->record(*event);
    event->wait("a test's kernel");
  };
  std::async(std::launch::async, [&] {
    use_gpu();
    EXPECT_EQ(current(), nullptr);
    device->select();
    const void* selected = current();
    EXPECT_NE(selected, nullptr);
    use_gpu();
    EXPECT_EQ(current(), selected);
  }).get();
}

// Only the strict GPU can be held up.
TEST_F(GpuTest, AJobMayFailWhileAStepWaitsForTheGpu) {
  if (gpus().list().front().model != "strict") GTEST_SKIP() << "it needs the strict GPU";
  Servers servers(job_of(2));
  std::promise<void> waits;
  std::promise<void> has_thrown;
  auto other = std::async(std::launch::async, [&, own = servers.options]() mutable {
    own.rank = 1;
    blocking::Worker worker(own);
    (void)worker.dense("t", toy_tensors, Add{}, bsp());
    waits.get_future().wait();
  });
  blocking::Worker worker(servers.options);
  auto stream = device->make_stream();
  auto table = worker.dense("t", toy_tensors, Add{}, bsp(), {}, Gpu{0, stream->handle()});
  static_cast<StrictQueue*>(stream->handle())->give([&waits, thrown = has_thrown.get_future().share()] {
    waits.set_value();
    thrown.wait();
    std::this_thread::sleep_for(std::chrono::milliseconds(100));  // The handles are more likely to be gone by then.
  });
  EXPECT_THAT(error_of([&] { return table.push_pull(1); }), HasSubstr("worker 1 ended without leaving"));
  stream.reset();
  has_thrown.set_value();
  other.get();
}

}  // namespace
}  // namespace paceline::test

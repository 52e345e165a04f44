#include <sys/resource.h>

#include <boost/asio/co_spawn.hpp>
#include <paceline/servers.hpp>
#include <paceline/worker.hpp>

#include "app/cluster/cluster.hpp"
#include "app/console.hpp"
#include "models/network.hpp"
#include "transport/network.hpp"

namespace paceline::app {
namespace {

namespace asio = boost::asio;

constexpr std::size_t trial_floats = std::size_t{1} << 18;

awaitable<void> exchange_once(Options options) {
  Worker worker = co_await Worker::join(options);
  const std::vector<TensorSpec> tensors{{"trial", {trial_floats}}};
  const Table table = co_await worker.dense("trial", tensors, Add{}, bsp());
  std::ranges::fill(table.gradient(0), 1.0F);
  co_await table.push_pull(1);
  const bool intact = std::ranges::equal(table.weights(0), table.gradient(0));
  co_await worker.leave();
  if (!intact) throw Error("a trial push came back changed");
}

// Runs a whole job in this process.
void try_transport(Transport transport) {
  asio::io_context loop;
  std::exception_ptr failure;
  const auto note = [&](const std::exception_ptr& error) { failure = failure ? failure : error; };
  Options options{.secret = Secret::random_text(), .transport = transport};
  const auto start_the_rest = [&](const std::string& address) {
    options.coordinator = address;
    asio::co_spawn(loop, run_shard(options), note);
    asio::co_spawn(loop, exchange_once(options), note);
  };
  asio::co_spawn(loop, run_coordinator(options, start_the_rest), note);
  loop.run();
  if (failure) std::rethrow_exception(failure);
}

std::string locked_memory_note() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return "";
  return fmt::format(
      "; but locked memory is limited to {} KiB, and a worker needs twice the model: `ulimit -l unlimited`",
      limit.rlim_cur / 1024);
}

std::string check_transport(Transport transport) {
  const auto offer = require_transport(transport);
  try_transport(transport);
  return offer + (transport == Transport::rdma ? locked_memory_note() : "");
}

// With all weights zero, both classes are equally likely, so the last bias's gradient is known.
std::string check_device(std::string_view device) {
  const auto backend = models::open_backend(device, 1);
  const auto architecture = models::reference_network("cnn", {1, 4, 4}, 2);
  std::vector<std::vector<float>> memory;
  std::vector<models::Binding> bindings;
  for (const auto& parameter : models::parameters_of(architecture)) {
    float* values = memory.emplace_back(2 * parameter.count()).data();
    bindings.push_back({values, values + parameter.count()});
  }
  models::Network network(architecture, *backend, 1, bindings);
  (void)network.forward(std::array<float, 16>{}, std::array{0U});
  network.backward([](std::size_t) {});
  if (bindings.back().gradient[0] != -0.5F) throw Error("a trial step gave a wrong gradient");
  return backend->description();
}

template <class Check>
bool show(Console& console, std::string_view name, Check check) {
  try {
    console.line(fmt::format("  {:<5} works  {}", name, check()));
    return true;
  } catch (const std::exception& error) {
    console.line(fmt::format("  {:<5} no     {}", name, error.what()));
    return false;
  }
}

}  // namespace

int doctor_command(const DoctorArguments& arguments) {
  if (const auto launch = detect_launch()) return doctor_as_task(*launch, arguments);
  Console console;
  bool can_send = false;
  console.line("transports, in the order that auto tries them");
  for (const auto transport : {Transport::shm, Transport::rdma, Transport::tcp}) {
    can_send |= show(console, to_string(transport), [&] { return check_transport(transport); });
  }
  bool can_compute = false;
  console.line("devices");
  for (const std::string_view device : {"cpu", "cuda"}) {
    can_compute |= show(console, device, [&] { return check_device(device); });
  }
  return can_send && can_compute ? status_done : status_failed;
}

}  // namespace paceline::app

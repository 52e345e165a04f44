#include <sys/resource.h>

#include "app/cluster/cluster.hpp"
#include "app/console.hpp"
#include "app/rdma_doctor.hpp"
#include "app/trial_job.hpp"
#include "models/device_choice.hpp"
#include "models/gpu_checks.hpp"
#include "models/network.hpp"
#include "transport/network.hpp"
#include "transport/verbs/settings.hpp"

namespace paceline::app {
namespace {

constexpr std::size_t trial_floats = std::size_t{1} << 18;

void exchange_once(blocking::Worker& worker) {
  auto table = worker.dense("trial", {{"trial", {trial_floats}}}, Add{}, bsp());
  std::ranges::fill(table.gradient(0), 1.0F);
  table.push_pull(1);
  if (!std::ranges::equal(table.weights(0), table.gradient(0))) throw Error("a trial push came back changed");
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
  run_trial_job(transport, exchange_once);
  return offer + (transport == Transport::rdma ? locked_memory_note() : "");
}

std::string check_encryption() {
  run_trial_job(Transport::tcp, exchange_once, {}, {}, Encryption::on);
  return "TLS 1.3, by default for TCP between hosts";
}

// With all weights zero, both classes are equally likely, so the last bias's gradient is known.
std::string check_device(std::string_view device) {
  const models::DeviceChoice device_choice = models::choose_device({.device = std::string(device)});
  const auto architecture = models::reference_network("cnn", {1, 4, 4}, 2);
  models::Stock stock(*device_choice.backend);
  std::vector<models::Binding> bindings;
  for (const auto& parameter : models::parameters_of(architecture)) {
    const std::vector<float> zeros(parameter.count());
    bindings.push_back({stock.put(zeros).data(), stock.put(zeros).data()});
  }
  models::Network network(architecture, *device_choice.backend, 1, bindings);
  network.forward(1);
  network.backward([](std::size_t) {});
  if (stock.get({bindings.back().gradient, 1})[0] != -0.5F) throw Error("a trial step gave a wrong gradient");
  return device_choice.description + (device_choice.gpu ? "; paceline doctor --gpu checks it in full" : "");
}

template <class Check>
bool show(Console& console, std::string_view name, Check check, std::size_t width = 5) {
  try {
    console.line(fmt::format("  {:<{}} works  {}", name, width, check()));
    return true;
  } catch (const std::exception& error) {
    console.line(fmt::format("  {:<{}} no     {}", name, width, error.what()));
    return false;
  }
}

void show_rdma(Console& console, const RdmaSettings& settings) {
  const auto checks =
      rdma_checks(settings, [](const RdmaSettings& port) { run_trial_job(Transport::rdma, exchange_once, {}, port); });
  if (checks.empty()) return;
  const auto set = verbs::to_string(settings);
  console.line(fmt::format("RDMA, with {}", set.empty() ? "no PACELINE_RDMA_ variable set" : set));
  std::size_t width = 0;
  for (const auto& check : checks) width = std::max(width, check.name.size());
  for (const auto& check : checks) show(console, check.name, check.run, width);
}

}  // namespace

int doctor_command(const DoctorArguments& arguments) {
  if (const auto launch = detect_launch()) return doctor_as_task(*launch, arguments);
  Console console;
  const auto rdma = verbs::completed({});
  bool can_send = false;
  console.line("transports, in the order that auto tries them");
  for (const auto transport : {Transport::shm, Transport::rdma, Transport::tcp}) {
    can_send |= show(console, to_string(transport), [&] { return check_transport(transport); });
  }
  console.line("encryption");
  show(console, "tls", check_encryption);
  show_rdma(console, rdma);
  bool can_compute = false;
  console.line("devices");
  for (const std::string_view device : {"cpu", "cuda"}) {
    can_compute |= show(console, device, [&] { return check_device(device); });
  }
  return can_send && can_compute ? status_done : status_failed;
}

}  // namespace paceline::app

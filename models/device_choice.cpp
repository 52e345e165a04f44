#include "models/device_choice.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <map>

#include "base/errors.hpp"
#include "models/nvidia_libraries.hpp"

namespace paceline::models {
namespace {

// More than a host has workers.
constexpr std::size_t most_turns = 1024;

// A claim is a socket's name in Linux's abstract namespace, so it leaves no file and ends with its process, however
// that ends. It never listens. Returns null if another process has it.
std::shared_ptr<void> claim(const GpuInfo& gpu, std::size_t turn) {
  const int descriptor = ::socket(AF_UNIX, SOCK_STREAM, 0);
  if (descriptor < 0) throw running_error("cannot claim a GPU: {}", errno_text());
  ::fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  std::shared_ptr<void> held(new int(descriptor), [](const int* owned) {
    ::close(*owned);
    delete owned;
  });
  sockaddr_un name{.sun_family = AF_UNIX};
  fmt::format_to_n(name.sun_path + 1, sizeof name.sun_path - 1, "paceline/gpu/{}/{}", gpu.id, turn);
  if (::bind(descriptor, reinterpret_cast<const sockaddr*>(&name), sizeof name) == 0) return held;
  if (errno != EADDRINUSE) throw running_error("cannot claim a GPU: {}", errno_text());
  return nullptr;
}

// Starting at the rank gives worker r GPU r on an idle host. One that will not open, as when another program fills it,
// is passed over.
DeviceChoice choose_gpu(const DeviceRequest& request) {
  const auto all = gpus().list();
  std::map<std::size_t, Error> refusals;
  for (std::size_t attempt = 0; attempt < most_turns * all.size() && refusals.size() < all.size(); ++attempt) {
    const auto index = (request.rank + attempt) % all.size();
    if (refusals.contains(index)) continue;
    DeviceChoice device_choice{.claim = claim(all[index], attempt / all.size()), .is_shared = attempt >= all.size()};
    if (!device_choice.claim) continue;
    try {
      device_choice.backend = gpu_backend(static_cast<int>(index), request.precision);
    } catch (const Error& error) {
      refusals.emplace(index, error);
      continue;
    }
    device_choice.gpu = static_cast<int>(index);
    device_choice.description =
        fmt::format("GPU {} ({}; {})", index, all[index].model, device_choice.backend->description());
    if (!refusals.empty()) device_choice.description += fmt::format(", since {}", refusals.begin()->second.what());
    return device_choice;
  }
  if (!refusals.empty()) throw Error(refusals.begin()->second);
  throw input_error("each GPU of this host has {} workers already", most_turns);
}

}  // namespace

DeviceChoice choose_device(const DeviceRequest& request) {
  std::string why;
  try {
    if (request.device != "cpu") return choose_gpu(request);
  } catch (const Error& error) {
    if (request.device == "cuda") throw;
    why = fmt::format(", since {}", error.what());
  }
  DeviceChoice device_choice{.backend = cpu_backend(request.threads)};
  device_choice.description = fmt::format("the CPU ({}){}", device_choice.backend->description(), why);
  return device_choice;
}

std::string first_choice_of_gpu(std::uint32_t rank) try {
  const auto all = gpus().list();
  return all[rank % all.size()].pci_address;
} catch (const Error&) {
  return {};
}

void require_gpu() {
  try {
    (void)gpus().list();
    (void)load_gpu_layers();
  } catch (const Error& error) {
    throw input_error("{}; to train without a GPU, use the device auto or cpu", error.what());
  }
}

std::unique_ptr<Backend> gpu_backend(int index, Precision precision) {
  auto* make = load_gpu_layers();
  return std::unique_ptr<Backend>(make(gpus().open(index), precision));
}

}  // namespace paceline::models

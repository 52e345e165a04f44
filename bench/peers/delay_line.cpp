// Cables with a delay, for a kernel that has no netem. bench/hosts.py runs it.
//
// `delay_line MICROSECONDS A B [A B]...` makes TAP devices of those names, and passes each frame from one of a pair to
// the other after that time. It prints a line once they exist, and ends when its standard input closes.

#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <string>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t max_frame_bytes = 128 << 10;  // A 64 KiB packet that is not yet segmented, and its headers.

struct Frame {
  Clock::time_point due;
  int device = -1;
  std::vector<char> bytes;
};

void require(bool ok, const char* what) {
  if (!ok) {
    std::perror(what);
    std::exit(1);
  }
}

// With offloads the kernel hands over many TCP segments as one frame, and computes no checksum.
int open_tap(const std::string& name) {
  const int device = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
  require(device >= 0, "/dev/net/tun");
  ifreq request{};
  name.copy(request.ifr_name, IFNAMSIZ - 1);
  request.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR;
  require(ioctl(device, TUNSETIFF, &request) == 0, name.c_str());
  require(ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6) == 0, "offloads");
  return device;
}

void wait_for_work(std::vector<pollfd>& inputs, const std::deque<Frame>& frames) {
  timespec timeout{};
  if (!frames.empty()) {
    const auto left_ns = std::max(std::chrono::nanoseconds(frames.front().due - Clock::now()), {}).count();
    timeout = {.tv_sec = left_ns / 1'000'000'000, .tv_nsec = left_ns % 1'000'000'000};
  }
  require(ppoll(inputs.data(), inputs.size(), frames.empty() ? nullptr : &timeout, nullptr) >= 0, "ppoll");
}

void deliver_due(std::deque<Frame>& frames) {
  for (; !frames.empty() && frames.front().due <= Clock::now(); frames.pop_front()) {
    const Frame& frame = frames.front();
    // A device that is still down gives EIO, and loses the frame as an unplugged cable would.
    require(write(frame.device, frame.bytes.data(), frame.bytes.size()) >= 0 || errno == EIO, "write");
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 4 || argc % 2 != 0) {
    std::fputs("Usage: delay_line MICROSECONDS A B [A B]...\n", stderr);
    return 2;
  }
  const std::chrono::microseconds delay(std::stol(argv[1]));
  std::vector<pollfd> inputs;
  for (int at = 2; at < argc; ++at) inputs.push_back({.fd = open_tap(argv[at]), .events = POLLIN, .revents = 0});
  inputs.push_back({.fd = STDIN_FILENO, .events = POLLIN, .revents = 0});
  std::puts("ready");
  std::fflush(stdout);

  // All wait equally long, so one queue is in order. The links' rates times the delay bound it.
  std::deque<Frame> frames;
  std::vector<char> buffer(max_frame_bytes);
  while (inputs.back().revents == 0) {
    wait_for_work(inputs, frames);
    deliver_due(frames);
    for (size_t at = 0; at + 1 < inputs.size(); ++at) {
      if (inputs[at].revents == 0) continue;
      const ssize_t size = read(inputs[at].fd, buffer.data(), buffer.size());
      require(size > 0 || errno == EAGAIN, "read");
      if (size > 0) frames.push_back({Clock::now() + delay, inputs[at ^ 1].fd, {buffer.data(), buffer.data() + size}});
    }
  }
}

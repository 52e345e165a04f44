// The floor for a push-pull round: two spinning processes with no protocol. The client sends a gradient; the server
// subtracts it from its weights and sends them back. It is the fastest such program that we know, not a proof.
//
// Prints "push_pull/<transport>/<bytes> <median microseconds>" lines. bench/compare.py builds it for this processor.

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

namespace {

constexpr size_t chunk_floats = 32 * 1024;
constexpr size_t window_chunks = 4;  // Few enough in flight that socket buffers stay in cache.

void require(bool ok, const char* what) {
  if (!ok) {
    std::perror(what);
    std::exit(1);
  }
}

// The bytes that a non-blocking call moved; zero when it would have had to wait.
size_t moved(ssize_t result) {
  require(result > 0 || (result < 0 && errno == EAGAIN), "socket");
  return result > 0 ? result : 0;
}

void send_all(int socket, const float* data, size_t count) {
  const auto* bytes = reinterpret_cast<const char*>(data);
  for (size_t at = 0, size = count * sizeof(float); at < size;)
    at += moved(send(socket, bytes + at, size - at, MSG_DONTWAIT));
}

void receive_all(int socket, float* data, size_t count) {
  auto* bytes = reinterpret_cast<char*>(data);
  for (size_t at = 0, size = count * sizeof(float); at < size;)
    at += moved(recv(socket, bytes + at, size - at, MSG_DONTWAIT));
}

template <class Round>
void report(const char* transport, size_t count, int rounds, Round round) {
  std::vector<double> times;
  for (int i = 0; i < rounds; ++i) {
    const auto start = std::chrono::steady_clock::now();
    round(i);
    times.push_back(std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(times);
  std::printf("push_pull/%s/%zu %.3f\n", transport, count * sizeof(float), times[times.size() / 2]);
  std::fflush(stdout);
  wait(nullptr);
}

void over_tcp(size_t count, int rounds) {
  sockaddr_in address{.sin_family = AF_INET, .sin_port = 0, .sin_addr = {htonl(INADDR_LOOPBACK)}, .sin_zero = {}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  require(bind(listener, generic, length) == 0 && listen(listener, 1) == 0, "listen");
  getsockname(listener, generic, &length);
  const int client = socket(AF_INET, SOCK_STREAM, 0);
  require(connect(client, generic, length) == 0, "connect");
  const int server = accept(listener, nullptr, nullptr);
  const int on = 1;
  for (int end : {client, server}) setsockopt(end, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);

  if (fork() == 0) {
    std::vector<float> weights(count), inbox(chunk_floats);
    for (int i = 0; i < rounds; ++i) {
      for (size_t at = 0; at < count; at += chunk_floats) {
        const size_t size = std::min(chunk_floats, count - at);
        receive_all(server, inbox.data(), size);
        for (size_t j = 0; j < size; ++j) weights[at + j] -= 0.01F * inbox[j];
        send_all(server, &weights[at], size);
      }
    }
    _exit(0);
  }
  std::vector<float> gradient(count, 1.0F), weights(count);
  report("tcp", count, rounds, [&](int) {
    const size_t size = count * sizeof(float);
    const size_t piece = chunk_floats * sizeof(float);
    const auto* out = reinterpret_cast<const char*>(gradient.data());
    auto* in = reinterpret_cast<char*>(weights.data());
    for (size_t sent = 0, received = 0; received < size;) {
      if (sent < size && sent - received < window_chunks * piece) {
        sent += moved(send(client, out + sent, std::min(piece, size - sent), MSG_DONTWAIT));
      }
      received += moved(recv(client, in + received, size - received, MSG_DONTWAIT));
    }
  });
  for (int end : {listener, client, server}) close(end);
}

void over_shared_memory(size_t count, int rounds) {
  const size_t bytes = 4096 + 2 * count * sizeof(float);
  auto* page = static_cast<char*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  require(page != MAP_FAILED, "mmap");
  auto& pushed = *new (page) std::atomic<int>(-1);
  auto& pulled = *new (page + 128) std::atomic<int>(-1);
  auto* gradient = reinterpret_cast<float*>(page + 4096);
  float* copy = gradient + count;
  std::fill_n(gradient, count, 1.0F);

  if (fork() == 0) {
    std::vector<float> weights(count);
    for (int i = 0; i < rounds; ++i) {
      while (pushed.load() != i) {
      }
      for (size_t j = 0; j < count; ++j) copy[j] = weights[j] -= 0.01F * gradient[j];
      pulled.store(i);
    }
    _exit(0);
  }
  report("shm", count, rounds, [&](int i) {
    pushed.store(i);
    while (pulled.load() != i) {
    }
  });
  munmap(page, bytes);
}

}  // namespace

int main() {
  for (auto [bytes, rounds] :
       {std::pair{256, 5000}, {64 << 10, 2000}, {1 << 20, 400}, {16 << 20, 40}, {100 << 20, 15}}) {
    over_tcp(bytes / sizeof(float), rounds);
    over_shared_memory(bytes / sizeof(float), rounds);
  }
}

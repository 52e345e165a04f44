// The floor for a push-pull round: two spinning processes with no protocol. The client sends a gradient; the server
// subtracts it from its weights and sends them back. It is the fastest such program that we know, not a proof.
//
// `floor TEST BYTES ROUNDS` prints the median and the 99th percentile of a round, in microseconds. The tests `tcp` and
// `shm` are that round; `loopback` and `memcpy` move the bytes once. bench/compare.py builds it for this processor.

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>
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
void report(int rounds, Round round) {
  std::vector<double> times;
  for (int i = 0; i < rounds; ++i) {
    const auto start = std::chrono::steady_clock::now();
    round(i);
    times.push_back(std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count());
  }
  times.erase(times.begin());  // It has touched every page.
  std::ranges::sort(times);
  std::printf("%.3f %.3f\n", times[times.size() / 2], times[times.size() * 99 / 100]);
  wait(nullptr);
}

std::array<int, 2> connected_pair() {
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
  return {client, server};
}

void over_tcp(size_t count, int rounds) {
  const auto [client, server] = connected_pair();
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
  report(rounds, [&, socket = client](int) {
    const size_t size = count * sizeof(float);
    const size_t piece = chunk_floats * sizeof(float);
    const auto* out = reinterpret_cast<const char*>(gradient.data());
    auto* in = reinterpret_cast<char*>(weights.data());
    for (size_t sent = 0, received = 0; received < size;) {
      if (sent < size && sent - received < window_chunks * piece) {
        sent += moved(send(socket, out + sent, std::min(piece, size - sent), MSG_DONTWAIT));
      }
      received += moved(recv(socket, in + received, size - received, MSG_DONTWAIT));
    }
  });
}

void stream_over_tcp(size_t count, int rounds) {
  const auto [client, server] = connected_pair();
  const bool is_server = fork() == 0;
  std::vector<float> values(count, 1.0F);
  if (is_server) {
    for (int i = 0; i < rounds; ++i) {
      receive_all(server, values.data(), count);
      send_all(server, values.data(), 1);
    }
    _exit(0);
  }
  report(rounds, [&, socket = client](int) {
    for (size_t at = 0; at < count; at += chunk_floats)
      send_all(socket, &values[at], std::min(chunk_floats, count - at));
    receive_all(socket, values.data(), 1);
  });
}

void copy_in_memory(size_t count, int rounds) {
  std::vector<float> from(count, 1.0F), to(count);
  report(rounds, [&](int) {
    std::memcpy(to.data(), from.data(), count * sizeof(float));
    from.swap(to);
  });
  require(to.back() == 1, "memcpy");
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
  report(rounds, [&](int i) {
    pushed.store(i);
    while (pulled.load() != i) {
    }
  });
}

}  // namespace

int main(int count, char** words) {
  require(count == 4, "usage: floor tcp|shm|loopback|memcpy BYTES ROUNDS");
  const std::string_view test = words[1];
  const auto measure = test == "tcp"        ? over_tcp
                       : test == "shm"      ? over_shared_memory
                       : test == "loopback" ? stream_over_tcp
                                            : copy_in_memory;
  measure(std::stoul(words[2]) / sizeof(float), 1 + std::stoi(words[3]));
}

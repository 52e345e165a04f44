#include "bench/partner.hpp"

#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>

#include <boost/asio/connect.hpp>
#include <boost/asio/ip/tcp.hpp>

#include "transport/address.hpp"
#include "transport/file.hpp"
#include "transport/tcp/tls_session.hpp"

namespace paceline::bench {
namespace {

using boost::asio::ip::tcp;

constexpr std::chrono::seconds proof_patience{10};
constexpr std::chrono::seconds answer_patience{30};
constexpr std::chrono::minutes case_patience{30};

// Lines through TLS, which also proves that the other side knows the user's secret.
class OrderChannel {
 public:
  OrderChannel(tcp::socket socket, bool is_connector)
      : socket_(std::move(socket)), tls_(socket_.native_handle(), Secret::of_user(), is_connector) {
    ::fcntl(socket_.native_handle(), F_SETFD, FD_CLOEXEC);
    const auto deadline = std::chrono::steady_clock::now() + proof_patience;
    while (!tls_.shake_hands()) {
      if (!is_readable_by(deadline)) throw running_error("the other side did not prove the secret in time");
    }
  }

  [[nodiscard]] std::string own_host() const { return socket_.local_endpoint().address().to_string(); }

  void write(std::string line) {
    line += '\n';
    const iovec part{line.data(), line.size()};
    if (tls_.send({&part, 1}) < line.size()) throw running_error("the other side hung up");
  }

  /// Empty if none comes.
  std::string read(std::chrono::seconds patience) {
    const auto deadline = std::chrono::steady_clock::now() + patience;
    std::string line(256, '\0');
    const iovec part{line.data(), line.size()};
    auto count = tls_.receive({&part, 1});
    while (!count && is_readable_by(deadline)) count = tls_.receive({&part, 1});
    return line.substr(0, std::min(count.value_or(0), line.find('\n')));
  }

 private:
  bool is_readable_by(std::chrono::steady_clock::time_point deadline) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
    pollfd wanted{.fd = socket_.native_handle(), .events = POLLIN};
    return left.count() > 0 && ::poll(&wanted, 1, static_cast<int>(left.count())) != 0;
  }

  tcp::socket socket_;
  TlsSession tls_;
};

class LocalPartner final : public Partner {
 public:
  LocalPartner(std::string program, const Order& order) {
    std::array<int, 2> ends{};
    if (::pipe(ends.data()) != 0) throw running_error("cannot make a pipe: {}", errno_text());
    output_ = File(ends[0]);
    const File its_end(ends[1]);
    std::string flag = "--order=" + order.line();
    std::array<char*, 3> words{program.data(), flag.data(), nullptr};
    posix_spawn_file_actions_t actions;
    ::posix_spawn_file_actions_init(&actions);
    ::posix_spawn_file_actions_adddup2(&actions, its_end.get(), STDOUT_FILENO);
    const int failure = ::posix_spawnp(&pid_, program.c_str(), &actions, nullptr, words.data(), environ);
    ::posix_spawn_file_actions_destroy(&actions);
    if (failure != 0) throw running_error("cannot start {}: {}", program, errno_text(failure));
  }
  LocalPartner(const LocalPartner&) = delete;
  LocalPartner& operator=(const LocalPartner&) = delete;
  ~LocalPartner() override {
    ::kill(pid_, SIGKILL);
    ::waitpid(pid_, nullptr, 0);
  }

  std::string address() override {
    std::string line;
    for (char letter = 0; ::read(output_.get(), &letter, 1) == 1; line += letter) {
      if (letter == '\n') return line;
    }
    throw running_error("the benchmark's second process did not start");
  }

  [[nodiscard]] double memory_bytes() const override { return memory_of(std::to_string(pid_)); }

 private:
  pid_t pid_ = 0;
  File output_;
};

class RemotePartner final : public Partner {
 public:
  RemotePartner(const std::string& remote, const Order& order) : channel_(dial(remote), true) {
    channel_.write(order.line());
  }

  std::string address() override {
    auto line = channel_.read(answer_patience);
    if (line.empty()) throw running_error("the other host did not start the case; its output says why");
    return line;
  }

  [[nodiscard]] double memory_bytes() const override { return 0; }

 private:
  tcp::socket dial(const std::string& remote) {
    const auto address = Address::parse(remote);
    tcp::socket socket(loop_);
    boost::system::error_code error;
    const auto found = tcp::resolver(loop_).resolve(address.host, std::to_string(address.port), error);
    if (!error) boost::asio::connect(socket, found, error);
    if (error)
      throw running_error("cannot reach {}: {}; start `paceline-bench --listen` there", remote, error.message());
    return socket;
  }

  boost::asio::io_context loop_;
  OrderChannel channel_;
};

void serve_one(const std::string& program, tcp::socket socket) {
  OrderChannel channel(std::move(socket), false);
  Order order = Order::parse(channel.read(answer_patience));
  // Only those that listen, so that nobody can have this host connect elsewhere.
  if (order.task != "host" && order.task != "echo") throw input_error("only host and echo can be ordered from afar");
  order.address = channel.own_host();
  LocalPartner partner(program, order);
  channel.write(partner.address());
  (void)channel.read(case_patience);  // The other side hangs up when the case is over.
}

}  // namespace

std::unique_ptr<Partner> Site::start(const Order& order) const {
  if (remote.empty()) return std::make_unique<LocalPartner>(program, order);
  return std::make_unique<RemotePartner>(remote, order);
}

void serve_orders(const std::string& program, const std::string& address) {
  const auto wanted = Address::parse(address);
  (void)Secret::of_user();
  boost::asio::io_context loop;
  tcp::acceptor acceptor(loop,
                         tcp::resolver(loop).resolve(wanted.host, std::to_string(wanted.port)).begin()->endpoint());
  ::fcntl(acceptor.native_handle(), F_SETFD, FD_CLOEXEC);
  announce("on the other host, run: paceline-bench --connect=" +
           Address{wanted.host, acceptor.local_endpoint().port()}.text());
  while (true) {
    tcp::socket socket = acceptor.accept();
    try {
      serve_one(program, std::move(socket));
    } catch (const std::exception& error) {
      fmt::print(stderr, "paceline-bench: {}\n", error.what());
    }
  }
}

double memory_of(const std::string& process) {
  std::ifstream rollup("/proc/" + process + "/smaps_rollup");
  double kibibytes = 0;
  for (std::string word; rollup >> word;) {
    if (word == "Pss:") rollup >> kibibytes;
  }
  return kibibytes * 1024;
}

void announce(const std::string& line) {
  std::puts(line.c_str());
  std::fflush(stdout);
}

}  // namespace paceline::bench

#include "bench/partner.hpp"

#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>

#include <boost/asio/ip/tcp.hpp>
#include <fmt/ranges.h>

#include "transport/address.hpp"
#include "transport/file.hpp"
#include "transport/secret.hpp"

namespace paceline::bench {
namespace {

using boost::asio::ip::tcp;

constexpr std::chrono::seconds proof_patience{10};
constexpr std::chrono::seconds answer_patience{30};
constexpr std::chrono::minutes case_patience{30};

std::string read_line(tcp::iostream& stream) {
  std::array<char, 256> line{};
  stream.expires_after(answer_patience);
  stream.getline(line.data(), line.size());
  return line.data();
}

// Each side sends a challenge, and then proves that it knows the user's secret. The listener's proof comes last.
void authenticate(tcp::iostream& stream, const Secret& secret, bool is_connector) {
  const auto send = [&](const Secret::Word& word) {
    stream.write(reinterpret_cast<const char*>(word.data()), std::ssize(word)).flush();
  };
  const auto receive = [&] {
    Secret::Word word{};
    stream.read(reinterpret_cast<char*>(word.data()), std::ssize(word));
    return word;
  };
  stream.expires_after(proof_patience);
  const auto listener = is_connector ? stream.socket().remote_endpoint() : stream.socket().local_endpoint();
  const auto host = listener.address();
  // In the form in which a listener on both kinds of address sees it.
  const auto as_v6 = host.is_v6() ? host.to_v6() : make_address_v6(boost::asio::ip::v4_mapped, host.to_v4());
  Secret::Occasion occasion{.listener = fmt::format("bench {} {}", fmt::join(as_v6.to_bytes(), "."), listener.port())};
  send(occasion.challenges[is_connector ? 0 : 1] = Secret::random_word());
  occasion.challenges[is_connector ? 1 : 0] = receive();
  if (!stream) throw running_error("the other side sent no challenge: {}", stream.error().message());
  if (is_connector) send(secret.proof(true, occasion));
  if (!secret.accepts(receive(), !is_connector, occasion)) {
    throw input_error("the other side's secret is not this process's, which is from {}; give both the same",
                      secret.source());
  }
  if (!is_connector) send(secret.proof(false, occasion));
  stream.expires_after(answer_patience);
}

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
  RemotePartner(const std::string& remote, const Order& order) {
    const auto address = Address::parse(remote);
    stream_.expires_after(answer_patience);
    stream_.connect(address.host, std::to_string(address.port));
    if (stream_) authenticate(stream_, Secret::of_user(), true);
    if (!(stream_ << order.line() << '\n').flush()) {
      throw running_error("cannot reach {}: {}; start `paceline-bench --listen` there", remote,
                          stream_.error().message());
    }
  }

  std::string address() override {
    auto line = read_line(stream_);
    if (!stream_) throw running_error("the other host did not start the case; its output says why");
    return line;
  }

  [[nodiscard]] double memory_bytes() const override { return 0; }

 private:
  tcp::iostream stream_;
};

void serve_one(const std::string& program, tcp::iostream& stream) {
  Order order = Order::parse(read_line(stream));
  // Only those that listen, so that nobody can have this host connect elsewhere.
  if (order.task != "host" && order.task != "echo") throw input_error("only host and echo can be ordered from afar");
  order.address = stream.socket().local_endpoint().address().to_string();
  LocalPartner partner(program, order);
  (stream << partner.address() << '\n').flush();
  stream.expires_after(case_patience);
  stream.get();  // The other side hangs up when the case is over.
}

}  // namespace

std::unique_ptr<Partner> Site::start(const Order& order) const {
  if (remote.empty()) return std::make_unique<LocalPartner>(program, order);
  return std::make_unique<RemotePartner>(remote, order);
}

void serve_orders(const std::string& program, const std::string& address) {
  const auto wanted = Address::parse(address);
  const Secret secret = Secret::of_user();
  boost::asio::io_context loop;
  tcp::acceptor acceptor(loop,
                         tcp::resolver(loop).resolve(wanted.host, std::to_string(wanted.port)).begin()->endpoint());
  ::fcntl(acceptor.native_handle(), F_SETFD, FD_CLOEXEC);
  announce("on the other host, run: paceline-bench --connect=" +
           Address{wanted.host, acceptor.local_endpoint().port()}.text());
  while (true) {
    tcp::iostream stream(acceptor.accept());
    try {
      authenticate(stream, secret, false);
      serve_one(program, stream);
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

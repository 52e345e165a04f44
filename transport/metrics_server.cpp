// One request for each connection, of which only the first line counts. Boost.Beast would add more to a build than all
// of the coordinator does.

#include "transport/metrics_server.hpp"

#include "base/errors.hpp"
#include "transport/acceptor.hpp"

namespace paceline {
namespace {

constexpr std::size_t max_request_bytes = 16384;

std::string response_to(std::string_view request, const std::function<std::string()>& page) {
  const auto method = request.substr(0, request.find(' '));
  request.remove_prefix(std::min(request.size(), method.size() + 1));
  const bool is_page = request.substr(0, request.find_first_of(" ?")) == "/metrics";
  const bool is_known = method == "GET" || method == "HEAD";
  const std::string body = is_page && is_known ? page() : "See GET /metrics.\n";
  const char* status = is_page ? "200 OK" : "404 Not Found";
  return fmt::format(
      "HTTP/1.1 {}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}\r\n"
      "Allow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
      is_known ? status : "405 Method Not Allowed", body.size(), method == "HEAD" ? "" : body);
}

awaitable<void> answer_scrape(std::function<std::string()> page, SocketStream& stream, const bool& is_listening) try {
  (void)stream.prepare(Transport::tcp);
  std::string request;
  while (!request.ends_with("\n\r\n") && !request.ends_with("\n\n")) {
    if (request.size() == max_request_bytes) co_return;
    char letter = 0;
    co_await stream.read(std::as_writable_bytes(std::span(&letter, 1)));
    request += letter;
  }
  if (!is_listening) co_return;
  const std::string response = response_to(request, page);
  co_await stream.write(std::as_bytes(std::span(response)));
} catch (const Error&) {  // NOLINT(bugprone-empty-catch): it hung up, or was too slow.
}

}  // namespace

std::unique_ptr<Listener> serve_metrics(boost::asio::io_context& loop, const Address& address,
                                        std::function<std::string()> page) {
  return listen_for_streams(loop, address, std::bind_front(answer_scrape, std::move(page)));
}

}  // namespace paceline

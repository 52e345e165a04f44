#include "transport/tcp/congestion.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>

#include "transport/file.hpp"

namespace paceline {
namespace {

constexpr std::string_view unpaced = "reno";

bool paces(const std::string& name) { return name.starts_with("bbr"); }

void set_congestion_control([[maybe_unused]] int socket, [[maybe_unused]] std::string_view name) {
#ifndef PACELINE_POSIX_ONLY
  ::setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, name.data(), name.size());
#endif
}

}  // namespace

std::string congestion_control_of([[maybe_unused]] int socket) {
  std::array<char, 17> name{};  // The kernel's have at most 16 bytes.
#ifndef PACELINE_POSIX_ONLY
  socklen_t length = name.size() - 1;
  ::getsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, name.data(), &length);
#endif
  return name.data();
}

void postpone_pacing(int socket) {
  if (paces(congestion_control_of(socket))) set_congestion_control(socket, unpaced);
}

void choose_congestion_control(int socket, bool is_within_host) {
  if (is_within_host) return set_congestion_control(socket, unpaced);
  if (congestion_control_of(socket) != unpaced) return;  // As when its route names one.
  const File fresh(::socket(AF_INET, SOCK_STREAM, 0));
  if (const auto usual = congestion_control_of(fresh.get()); paces(usual)) set_congestion_control(socket, usual);
}

}  // namespace paceline

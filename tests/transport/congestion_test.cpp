#include "transport/tcp/congestion.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <gtest/gtest.h>

#include "transport/file.hpp"

namespace paceline::test {
namespace {

File new_socket() { return File(::socket(AF_INET, SOCK_STREAM, 0)); }

bool give(const File& socket, std::string_view name) {
  return ::setsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, name.data(), name.size()) == 0;
}

TEST(Congestion, OnlyOneThatPacesIsPostponed) {
  for (const auto& [name, at_the_start] : {std::pair{"cubic", "cubic"}, std::pair{"bbr", "reno"}}) {
    const File socket = new_socket();
    if (!give(socket, name)) GTEST_SKIP() << "this system does not let us choose " << name;
    postpone_pacing(socket.get());
    EXPECT_EQ(congestion_control_of(socket.get()), at_the_start);
  }
}

TEST(Congestion, ALinkBetweenHostsGetsTheSystemsOwnAndOneWithinAHostReno) {
  const File socket = new_socket();
  const auto usual = congestion_control_of(socket.get());
  ASSERT_NE(usual, "");
  postpone_pacing(socket.get());
  choose_congestion_control(socket.get(), false);
  EXPECT_EQ(congestion_control_of(socket.get()), usual);
  choose_congestion_control(socket.get(), true);
  EXPECT_EQ(congestion_control_of(socket.get()), "reno");
}

}  // namespace
}  // namespace paceline::test

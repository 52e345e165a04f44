#pragma once

#include <string>

/// Within a host nothing can be congested, and a congestion control that paces, such as BBR, only costs time: a third
/// of a large transfer. So links there use Reno, which every kernel has and lets anyone choose. Only Linux lets us.
namespace paceline {

/// Before a socket listens or connects. Linux paces a connection for good if it starts under BBR, so this has it start
/// under Reno. Others are left, since DCTCP must be there from the first packet.
void postpone_pacing(int socket);
/// Once it is connected. A link between hosts gets the system's own.
void choose_congestion_control(int socket, bool is_within_host);

/// Empty if the system does not say.
[[nodiscard]] std::string congestion_control_of(int socket);

}  // namespace paceline

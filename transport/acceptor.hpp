#pragma once

#include "transport/network.hpp"
#include "transport/socket_stream.hpp"

namespace paceline {

/// Both arguments outlive it. The stream is abandoned when its listener stops, or too many are waiting.
using OnStream = std::function<awaitable<void>(SocketStream& stream, const bool& is_listening)>;

/// Throws Error, or PortBusy.
[[nodiscard]] std::unique_ptr<Listener> listen_for_streams(boost::asio::io_context& loop, const Address& address,
                                                           OnStream on_stream);

}  // namespace paceline

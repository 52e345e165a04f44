#pragma once

#include "transport/network.hpp"

namespace paceline {

/// Answers HTTP's `GET /metrics` with `page`, to anyone. Throws Error, or PortBusy.
[[nodiscard]] std::unique_ptr<Listener> serve_metrics(boost::asio::io_context& loop, const Address& address,
                                                      std::function<std::string()> page);

}  // namespace paceline

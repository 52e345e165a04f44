#pragma once

#include <memory>

#include <boost/asio/io_context.hpp>

#include "transport/link.hpp"

namespace paceline {

/// A link over a connected stream socket. Payloads are written from, and read straight into, their places.
[[nodiscard]] std::shared_ptr<Link> make_tcp_link(boost::asio::io_context& loop, File socket, LinkInfo info);

}  // namespace paceline

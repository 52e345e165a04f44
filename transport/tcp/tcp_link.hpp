#pragma once

#include <memory>

#include <boost/asio/io_context.hpp>

#include "transport/link.hpp"
#include "transport/tcp/tls_session.hpp"

namespace paceline {

/// A link over a connected stream socket. Without `tls`, payloads are written from, and read straight into, their
/// places.
[[nodiscard]] std::shared_ptr<Link> make_tcp_link(boost::asio::io_context& loop, File socket, LinkInfo info,
                                                  std::unique_ptr<TlsSession> tls = {});

}  // namespace paceline

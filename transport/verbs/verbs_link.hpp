#pragma once

#include <memory>

#include <boost/asio/io_context.hpp>

#include "transport/link.hpp"
#include "transport/verbs/provider.hpp"

namespace paceline {

/// A link over a connected queue pair: a payload is an RDMA write and its frame a send behind it, the one path that
/// every provider has. Its receives are posted when this returns; the peer must not start its link before that.
/// `socket` is a connection to the same peer, whose end tells of its death, which an idle queue pair never notices.
[[nodiscard]] std::shared_ptr<Link> make_verbs_link(boost::asio::io_context& loop,
                                                    std::unique_ptr<verbs::QueuePair> queue_pair, File socket,
                                                    bool connected_first, LinkInfo info);

}  // namespace paceline

#pragma once

#include <memory>

#include <boost/asio/io_context.hpp>

#include "transport/link.hpp"

namespace paceline {

/// A link to a process of this host. Frames go through `rings`, which holds a RingPair. The receiver reads a lend where
/// it lies, and the sender copies a put into the receiver's memory.
[[nodiscard]] std::shared_ptr<Link> make_shm_link(boost::asio::io_context& loop, File socket,
                                                  std::shared_ptr<Arena> rings, bool connected_first, LinkInfo info);

}  // namespace paceline

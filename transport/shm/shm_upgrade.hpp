#pragma once

#include <boost/asio/io_context.hpp>

#include "transport/upgrade.hpp"

namespace paceline {

[[nodiscard]] std::unique_ptr<Upgrade> make_shm_upgrade(boost::asio::io_context& loop);

}  // namespace paceline

#pragma once

#include <boost/asio/io_context.hpp>

#include "transport/upgrade.hpp"
#include "transport/verbs/cards.hpp"

namespace paceline {

/// Throws if this host has no usable port. Borrows `cards`.
[[nodiscard]] std::unique_ptr<Upgrade> make_verbs_upgrade(boost::asio::io_context& loop, verbs::Cards& cards);

}  // namespace paceline

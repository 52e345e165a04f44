#pragma once

#include <boost/asio/io_context.hpp>

#include "transport/upgrade.hpp"
#include "transport/verbs/provider.hpp"

namespace paceline {

/// Loads the module. Throws with the cause and the remedy if it cannot.
[[nodiscard]] std::shared_ptr<verbs::Provider> load_verbs();

/// Throws if this host has no usable device.
[[nodiscard]] std::unique_ptr<Upgrade> make_verbs_upgrade(boost::asio::io_context& loop,
                                                          std::shared_ptr<verbs::Provider> provider);

}  // namespace paceline

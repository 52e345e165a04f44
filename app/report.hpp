#pragma once

namespace paceline::app {

/// A process that `train` started prints nothing. It writes lines to this descriptor, each a Report and then a text.
constexpr int report_descriptor = 3;

enum class Report : char {
  listening = 'a',  ///< The rank of a shard (or 0 for the coordinator), a space, and its address.
  line = 'l',
  warning = 'w',
  progress = 'p',  ///< The fraction done, a space, and a text.
  failure = 'f',
  bad_input = 'b',
};

}  // namespace paceline::app

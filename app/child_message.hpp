#pragma once

#include <functional>
#include <string_view>

namespace paceline::app {

/// A process that the local launcher started prints nothing. It writes lines to this descriptor, each a ChildMessage
/// and then a text.
constexpr int message_descriptor = 3;

enum class ChildMessage : char {
  listening = 'a',  ///< The coordinator's address.
  started = 's',    ///< Every role has joined.
  line = 'l',
  warning = 'w',
  progress = 'p',  ///< The samples so far, the fraction done and a text, with spaces between.
  saving = 'v',    ///< The job is stopping, and its last checkpoint is being written.
  failure = 'f',
  bad_input = 'b',
  resumable_failure = 'r',
};

/// Any thread.
using ChildMessageSink = std::function<void(ChildMessage, std::string_view)>;

}  // namespace paceline::app

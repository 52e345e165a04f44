#pragma once

#include <functional>
#include <string_view>

namespace paceline::app {

/// A process that the local launcher started prints nothing. It writes lines to this descriptor, each a Bulletin and
/// then a text.
constexpr int bulletin_descriptor = 3;

enum class Bulletin : char {
  listening = 'a',  ///< The coordinator's address.
  started = 's',    ///< Every role has joined.
  line = 'l',
  warning = 'w',
  progress = 'p',  ///< The samples so far, the fraction done and a text, with spaces between.
  saving = 'v',    ///< The job is stopping, and its last checkpoint is being written.
  failure = 'f',
  bad_input = 'b',
};

/// Any thread.
using BulletinSink = std::function<void(Bulletin, std::string_view)>;

}  // namespace paceline::app

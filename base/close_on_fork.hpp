#pragma once

#include <functional>

namespace paceline {

/// Returns the descriptor that `open` returns, which may be negative. A child made by fork() has /dev/null in its
/// place, so it neither keeps the file open nor writes to it. No fork comes between the opening and the marking.
/// This needs Linux; elsewhere the child keeps the file.
int close_on_fork(const std::function<int()>& open);

/// The same for one that is open already.
void close_on_fork(int descriptor);

}  // namespace paceline

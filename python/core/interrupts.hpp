#pragma once

namespace paceline::python {

/// Lets a long wait answer signals. Make one for each wait.
class Interrupts {
 public:
  /// Runs Python's signal handlers, and throws what they raise. Needs the GIL.
  void check();

 private:
  bool watches_ = false;
  unsigned seen_ = 0;
};

}  // namespace paceline::python

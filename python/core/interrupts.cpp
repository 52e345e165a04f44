#include "python/core/interrupts.hpp"

#include <nanobind/nanobind.h>

#include <atomic>
#include <csignal>
#include <utility>

namespace paceline::python {
namespace {

namespace nb = nanobind;

std::atomic<unsigned> presses;
std::atomic<void (*)(int)> pythons_handler;

void count_and_pass_on(int number) {
  ++presses;
  pythons_handler.load()(number);
}

// Returns false unless Ctrl-C stands for KeyboardInterrupt.
bool count_presses() {
  const auto signals = nb::module_::import_("signal");
  if (!signals.attr("getsignal")(SIGINT).is(signals.attr("default_int_handler"))) return false;
  struct sigaction action{};
  ::sigaction(SIGINT, nullptr, &action);
  if (action.sa_handler == count_and_pass_on) return true;
  if ((action.sa_flags & SA_SIGINFO) != 0 || action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) return false;
  pythons_handler = std::exchange(action.sa_handler, count_and_pass_on);
  return ::sigaction(SIGINT, &action, nullptr) == 0;
}

}  // namespace

// Python runs handlers on its main thread only, and that one is stuck in backward() while a GPU's thread waits here.
void Interrupts::check() {
  const auto threading = nb::module_::import_("threading");
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  if (threading.attr("get_ident")().equal(threading.attr("main_thread")().attr("ident"))) return;
  if (!watches_) {
    seen_ = presses;
    watches_ = count_presses();
  } else if (presses != seen_) {
    PyErr_SetNone(PyExc_KeyboardInterrupt);
    throw nb::python_error();
  }
}

}  // namespace paceline::python

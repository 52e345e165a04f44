#include <cstdlib>
#include <iostream>

#include <paceline/error.hpp>

#include "app/commands.hpp"
#include "app/console.hpp"

namespace paceline::app {
namespace {

int run_and_explain(int count, char** words) {
  try {
    return run_command_line(count, words);
  } catch (const Error& error) {
    print_problem("error", error.what());
    return error.kind() == Error::Kind::input ? status_bad_input : status_failed;
  } catch (const std::exception& error) {
    print_problem("error", error.what());
    return status_failed;
  }
}

}  // namespace
}  // namespace paceline::app

int main(int count, char** words) {
  ::setenv("GRPC_VERBOSITY", "NONE", 0);  // Its log has a line for each failed handshake.
  const int status = paceline::app::run_and_explain(count, words);
  std::cout.flush();
  std::fflush(nullptr);
  std::_Exit(status);  // A failed worker's pass may still be running, and must not meet destroyed statics.
}

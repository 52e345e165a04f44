#pragma once

#include <cstdint>
#include <string>
#include <vector>

/// Each returns the exit status, or throws Error.
namespace paceline::app {

constexpr int status_done = 0;
constexpr int status_failed = 1;
constexpr int status_bad_input = 2;
constexpr int status_signal_base = 128;

struct TrainArguments {
  std::string program;  ///< As it was called.
  std::string job_file;
  std::vector<std::string> overrides;
  std::string out;
};
int train_command(const TrainArguments& arguments);

/// What `train` passes to each process that it starts. It is not for users, and may change.
struct RoleArguments {
  std::string role;
  std::uint32_t rank = 0;
  std::string folder;
  std::string coordinator;
  std::string job_name;
};
int role_command(const RoleArguments& arguments);

int doctor_command();

}  // namespace paceline::app

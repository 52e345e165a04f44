#include "runtime/launch.hpp"

#include <unistd.h>
#include <xxhash.h>

#include <charconv>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "base/errors.hpp"
#include "transport/interfaces.hpp"

namespace paceline {
namespace {

// Slurm numbers the steps that are not srun's, such as salloc's shell, from here up.
constexpr std::uint32_t first_special_step = 0xFFFFFFF0;

std::optional<std::uint32_t> number_in(const char* variable) {
  const char* value = std::getenv(variable);
  if (value == nullptr) return std::nullopt;
  const std::string_view text = value;
  std::uint32_t number = 0;
  const auto parsed = std::from_chars(text.begin(), text.end(), number);
  if (parsed.ec != std::errc() || parsed.ptr != text.end()) {
    throw input_error("the launcher's variable {} is '{}', which is no whole number", variable, text);
  }
  return number;
}

std::string key_from(std::initializer_list<const char*> variables) {
  std::string all;
  for (const char* variable : variables) {
    const char* value = std::getenv(variable);
    all += fmt::format("{}\n", value != nullptr ? value : "");
  }
  return fmt::format("{:016x}", ::XXH3_64bits(all.data(), all.size()));
}

// Empty if it cannot be seen.
std::string namespace_of(pid_t process) {
  std::error_code unknown;
  return std::filesystem::read_symlink(fmt::format("/proc/{}/ns/net", process), unknown).string();
}

// A task that was put in a container or namespace of its own is on another host, whatever the launcher thinks.
bool shares_launchers_network() {
  const auto parents = namespace_of(::getppid());
  return parents.empty() || parents == namespace_of(::getpid());
}

std::optional<Launch> from_mpirun() {
  const auto task = number_in("OMPI_COMM_WORLD_RANK");
  const auto tasks = number_in("OMPI_COMM_WORLD_SIZE");
  if (!task || !tasks) return std::nullopt;
  // Open MPI's job number has only 16 bits that vary, but the last of these is random for each job.
  const auto key = key_from({"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"});
  return Launch{"mpirun", *task, *tasks, key, number_in("OMPI_COMM_WORLD_LOCAL_SIZE") == tasks};
}

// A plain sbatch script has SLURM_PROCID and SLURM_NTASKS too, but is no step.
std::optional<Launch> from_srun() {
  const auto step = number_in("SLURM_STEP_ID");
  if (!step || *step >= first_special_step) return std::nullopt;
  const auto task = number_in("SLURM_PROCID");
  auto tasks = number_in("SLURM_STEP_NUM_TASKS");
  if (!tasks) tasks = number_in("SLURM_NTASKS");
  if (!task || !tasks) return std::nullopt;
  const auto key = key_from({"SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"});
  return Launch{"srun", *task, *tasks, key, number_in("SLURM_STEP_NUM_NODES") == 1U};
}

}  // namespace

// mpirun comes first, since it may run inside a Slurm step.
std::optional<Launch> detect_launch() {
  auto launch = from_mpirun();
  if (!launch) launch = from_srun();
  if (!launch || launch->tasks == 1) return std::nullopt;
  if (launch->task >= launch->tasks) {
    throw input_error("{} says that this is task {} of {}", launch->launcher, launch->task, launch->tasks);
  }
  launch->on_one_host = launch->on_one_host && shares_launchers_network();
  return launch;
}

std::string network_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return fmt::format("{}/{}", boot.empty() ? host_name() : boot, namespace_of(::getpid()));
}

}  // namespace paceline

#include "runtime/control/launch.hpp"

#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <vector>

#include "base/errors.hpp"
#include "transport/interfaces.hpp"

namespace paceline {
namespace {

// Slurm numbers the steps that are not srun's, such as salloc's shell, from here up.
constexpr std::uint32_t first_special_step = 0xFFFFFFF0;
// Each pod has a port of its own, since pods on a host's network may share one node.
constexpr std::uint32_t first_pod_port = 7100;
constexpr std::string_view pytorch_job_master = "-master-0";

// Other launchers, and halves of those that we know. A rank counts from 0, and a size may be that of one host alone.
struct Sign {
  const char* variable;
  enum : std::uint8_t { rank, size, local_size } kind;
};
constexpr auto signs = std::to_array<Sign>({
    {"WORLD_SIZE", Sign::size},
    {"LOCAL_WORLD_SIZE", Sign::local_size},
    {"RANK", Sign::rank},
    {"LOCAL_RANK", Sign::rank},
    {"OMPI_COMM_WORLD_SIZE", Sign::size},
    {"OMPI_COMM_WORLD_RANK", Sign::rank},
    {"MV2_COMM_WORLD_SIZE", Sign::size},
    {"MV2_COMM_WORLD_RANK", Sign::rank},
    {"MV2_COMM_WORLD_LOCAL_RANK", Sign::rank},
    {"MPIRUN_NPROCS", Sign::size},
    {"MPIRUN_RANK", Sign::rank},
    {"PALS_LOCAL_SIZE", Sign::local_size},
    {"PALS_RANKID", Sign::rank},
    {"ALPS_APP_PE", Sign::rank},
    {"FLUX_JOB_SIZE", Sign::size},
    {"FLUX_TASK_RANK", Sign::rank},
    {"JSM_NAMESPACE_SIZE", Sign::size},
    {"JSM_NAMESPACE_RANK", Sign::rank},
    {"HOROVOD_SIZE", Sign::size},
    {"HOROVOD_RANK", Sign::rank},
    {"MP_PROCS", Sign::size},
    {"MP_CHILD", Sign::rank},
    {"PMI_SIZE", Sign::size},
    {"MPI_LOCALNRANKS", Sign::local_size},
    {"PMI_RANK", Sign::rank},
    {"PMI_ID", Sign::rank},
    {"MPI_LOCALRANKID", Sign::rank},
    {"PMIX_RANK", Sign::rank},
});

std::string_view text_in(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : "";
}

std::optional<std::uint32_t> number_of(std::string_view text) {
  std::uint32_t number = 0;
  const auto parsed = std::from_chars(text.begin(), text.end(), number);
  return parsed.ec == std::errc() && parsed.ptr == text.end() ? std::optional(number) : std::nullopt;
}

std::optional<std::uint32_t> number_in(const char* variable) {
  const auto number = number_of(text_in(variable));
  if (number || std::getenv(variable) == nullptr) return number;
  throw input_error("the launcher's variable {} is '{}', which is no whole number", variable, text_in(variable));
}

std::string key_of(std::string_view text) { return fmt::format("{:016x}", ::XXH3_64bits(text.data(), text.size())); }

std::string key_from(std::initializer_list<const char*> variables) {
  std::string all;
  for (const char* variable : variables) all += fmt::format("{}\n", text_in(variable));
  return key_of(all);
}

// Empty if they cannot be read.
std::vector<std::string> fields_of(pid_t process, const char* file, char separator) {
  std::ifstream text(fmt::format("/proc/{}/{}", process, file));
  std::vector<std::string> fields;
  for (std::string field; std::getline(text, field, separator);) fields.push_back(field);
  return fields;
}

std::optional<std::string> value_after(std::string_view prefix, const std::vector<std::string>& fields) {
  const auto found = std::ranges::find_if(fields, [&](const auto& field) { return field.starts_with(prefix); });
  return found == fields.end() ? std::nullopt : std::optional(found->substr(prefix.size()));
}

// MPICH names its job in no variable, and a process that asks over PMI can no longer start MPI. But the proxy that
// starts a host's tasks has mpiexec's address among its arguments. A script may stand between it and us.
std::string hydras_key(bool on_one_host) {
  if (!text_in("I_MPI_HYDRA_UUID").empty()) return key_from({"I_MPI_HYDRA_UUID"});
  pid_t proxy = ::getppid();
  while (value_after("PMI_RANK=", fields_of(proxy, "environ", '\0')) == text_in("PMI_RANK")) {
    const auto parent = value_after("PPid:\t", fields_of(proxy, "status", '\n'));
    if (std::ranges::count(fields_of(proxy, "cmdline", '\0'), "--control-port") > 0) break;
    proxy = static_cast<pid_t>(number_of(parent.value_or("")).value_or(0));
  }
  const auto arguments = fields_of(proxy, "cmdline", '\0');
  const auto flag = std::ranges::find(arguments, "--control-port");
  if (arguments.end() - flag >= 2) return key_of(flag[1]);
  // In a container of its own, every task's parent is 0 or 1.
  return on_one_host && proxy > 1 ? key_of(fmt::format("{} {}", network_identity(), proxy)) : "";
}

// A task that was put in a container or namespace of its own is on another host, whatever the launcher thinks.
bool shares_launchers_network() {
  const auto parents = network_namespace_of(::getppid());
  return parents.empty() || parents == network_namespace_of(::getpid());
}

std::optional<Launch> from_mpirun() {
  const auto task = number_in("OMPI_COMM_WORLD_RANK");
  const auto tasks = number_in("OMPI_COMM_WORLD_SIZE");
  if (!task || !tasks) return std::nullopt;
  // Open MPI's job number has only 16 bits that vary, but the last of these is random for each job.
  const auto key = key_from({"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"});
  return Launch{"mpirun", *task, *tasks, key, number_in("OMPI_COMM_WORLD_LOCAL_SIZE") == tasks};
}

// Hydra is the mpiexec of MPICH, MVAPICH and Intel MPI. Other launchers set the PMI variables too, but not the last.
std::optional<Launch> from_hydra() {
  const auto task = number_in("PMI_RANK");
  const auto tasks = number_in("PMI_SIZE");
  const auto local_tasks = number_in("MPI_LOCALNRANKS");
  if (!task || !tasks || !local_tasks) return std::nullopt;
  return Launch{"mpiexec", *task, *tasks, hydras_key(local_tasks == tasks), local_tasks == tasks};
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

std::optional<std::uint32_t> first_number_in(std::initializer_list<const char*> variables) {
  const auto* found =
      std::ranges::find_if(variables, [](const char* variable) { return std::getenv(variable) != nullptr; });
  return found == variables.end() ? std::nullopt : number_in(*found);
}

// The first is JOB-0.SERVICE in an Indexed Job or a TrainJob, and JOB-master-0 in a PyTorchJob. Empty if it is neither.
std::string pod_name(std::string_view first, std::uint32_t task) {
  const auto label = first.substr(0, first.find('.'));
  const auto domain = first.substr(label.size());
  if (!label.ends_with("-0")) return "";
  if (task > 0 && label.ends_with(pytorch_job_master) && text_in("JOB_COMPLETION_INDEX").empty())
    return fmt::format("{}-worker-{}{}", label.substr(0, label.size() - pytorch_job_master.size()), task - 1, domain);
  return fmt::format("{}{}{}", label.substr(0, label.size() - 1), task, domain);
}

Error unsupported(const char* variable) {
  return input_error(
      "{0} is {1}, so this seems to be one of several ranks, but the launcher is unknown or has set only some of its "
      "variables; start it with srun, mpirun or mpiexec, or for a Python script use torchrun or set RANK, WORLD_SIZE, "
      "MASTER_ADDR and MASTER_PORT; to run alone, unset {0}",
      variable, text_in(variable));
}

// What is no number is no sign: scripts set LOCAL_RANK to -1 to say that they run alone.
void require_alone(bool is_known_launch) {
  const auto value_of = [](const Sign& sign) { return number_of(text_in(sign.variable)); };
  const bool has_one_rank = is_known_launch || std::ranges::any_of(signs, [&](const Sign& sign) {
                              return sign.kind == Sign::size && value_of(sign) == 1U;
                            });
  for (const Sign& sign : signs) {
    const std::uint32_t least_of_several = sign.kind != Sign::rank ? 2 : static_cast<std::uint32_t>(has_one_rank);
    if (value_of(sign) >= least_of_several) throw unsupported(sign.variable);
  }
  if (!is_known_launch && number_of(text_in("SLURM_PROCID")) > 0U) throw unsupported("SLURM_PROCID");
}

}  // namespace

std::optional<Launch> detect_pods() {
  // A launcher in the pod, such as torchrun, has its own ranks.
  const bool has_launcher = !text_in("RANK").empty() && !text_in("LOCAL_RANK").empty();
  if (text_in("KUBERNETES_SERVICE_HOST").empty() || has_launcher) return std::nullopt;
  const auto task = first_number_in({"RANK", "PET_NODE_RANK", "JOB_COMPLETION_INDEX"});
  // An elastic job has a range there, and needs torchrun.
  const auto nodes = number_of(text_in("PET_NNODES"));
  const auto tasks = nodes ? *nodes : number_in("WORLD_SIZE").value_or(0);
  if (!task || tasks < 2) return std::nullopt;
  const auto first = text_in("MASTER_ADDR").empty() ? text_in("PET_MASTER_ADDR") : text_in("MASTER_ADDR");
  // RANK alone does not say how the other pods are named. A script then finds them as it does under torchrun.
  const bool is_known =
      first.find(pytorch_job_master) != std::string_view::npos || !text_in("JOB_COMPLETION_INDEX").empty();
  if (!text_in("RANK").empty() && (!is_known || pod_name(first, 0).empty())) return std::nullopt;
  if (pod_name(first, 0).empty()) {
    throw input_error(
        "this is one of {} pods, so MASTER_ADDR must be the first one's name, as in JOB-0.SERVICE, not '{}'", tasks,
        first);
  }
  if (*task >= tasks) throw input_error("this is pod {} of {}; give WORLD_SIZE the Job's completions", *task, tasks);
  const std::uint64_t port = number_in("PACELINE_POD_PORT").value_or(first_pod_port);
  if (port == 0 || port + tasks > 65536)
    throw input_error("PACELINE_POD_PORT is {}, but the ports of {} pods must lie from 1 to 65535", port, tasks);
  Launch launch{"Kubernetes", *task, tasks, key_of(first)};
  for (std::uint32_t pod = 0; pod < tasks; ++pod)
    launch.pods.push_back(fmt::format("{}:{}", pod_name(first, pod), port + pod));
  return launch;
}

// srun comes last, since the others may run inside a Slurm step.
std::optional<Launch> detect_launch() {
  auto launch = from_mpirun();
  if (!launch) launch = from_hydra();
  if (!launch) launch = from_srun();
  if (!launch) launch = detect_pods();
  if (!launch || launch->tasks == 1) {
    require_alone(launch.has_value());
    return std::nullopt;
  }
  if (launch->task >= launch->tasks) {
    throw input_error("{} says that this is task {} of {}", launch->launcher, launch->task, launch->tasks);
  }
  launch->on_one_host = launch->on_one_host && shares_launchers_network();
  return launch;
}

}  // namespace paceline

#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "train/run_folder.hpp"

/// Each returns the exit status, or throws Error.
namespace paceline::app {

constexpr int status_done = 0;
constexpr int status_failed = 1;
constexpr int status_bad_input = 2;
constexpr int status_signal_base = 128;

/// What a job that was told to stop is given for its last checkpoint, once it has begun to write it.
constexpr std::chrono::seconds save_time{120};

/// Calls one of those below.
int run_command_line(int count, char** words);

struct TrainArguments {
  std::string program;  ///< As it was called.
  std::string job_file;
  std::vector<std::string> overrides;
  std::string out;
  bool resume = false;
  bool trace = false;
};
int train_command(const TrainArguments& arguments);

/// What `train` passes to each process that it starts. It is not for users, and may change.
struct RoleArguments {
  std::string role;
  std::uint32_t rank = 0;
  std::string folder;
  std::string coordinator;
  std::string job_name;
  int launcher = 0;  ///< Its pid.
  train::Setbacks setbacks;
};
int role_command(const RoleArguments& arguments);

struct JoinArguments {
  std::string run;
  std::string role = "worker";
  std::vector<std::string> overrides;
};
int join_command(const JoinArguments& arguments);

struct ServeArguments {
  std::uint32_t workers = 1;
  std::uint32_t min_workers = 1;
  std::uint32_t shards = 1;
  std::optional<std::uint32_t> local_shards;
  std::optional<std::uint32_t> shard;
  std::uint32_t shard_threads = 1;
  std::uint32_t replicas = 0;
  std::string address;
  std::string coordinator;
  std::string job;
  std::string transport = "auto";
  std::string encryption = "auto";
  std::string advertise;
  std::string metrics;
  double join_seconds = 600;
  double wait_seconds = 600;
  std::vector<std::string> plugins;
  std::string out;
  bool trace = false;
};
int serve_command(const ServeArguments& arguments);

struct SimulateArguments {
  std::string job_file;
  std::vector<std::string> overrides;
  std::string run;
  std::optional<std::uint32_t> workers;
  std::vector<std::string> modes;
  std::vector<std::uint32_t> shards;
  double step_ms = 100;
  std::string distribution = "lognormal";
  double spread = 0.1;
  std::optional<double> model_mb;
  double link_gbit = 100;
  double latency_us = 5;
  std::uint64_t clocks = 1000;
  bool cancels_late = false;
  bool json = false;
};
int simulate_command(const SimulateArguments& arguments);

struct ModelArguments {
  std::string model;  ///< A file, or a run's folder.
  std::string data;
  std::string device = "auto";
  std::string label;  ///< For eval, as is `json`.
  bool json = false;
  std::string out;  ///< For predict.
};
int eval_command(const ModelArguments& arguments);
int predict_command(const ModelArguments& arguments);

struct SplitArguments {
  std::string job_file;
  std::vector<std::string> overrides;
  std::string out = "split.csv";
};
int split_command(const SplitArguments& arguments);

struct BatchesArguments {
  std::string job_file;
  std::vector<std::string> overrides;
  std::string listen = "127.0.0.1";
  std::string certificate;
};
/// It ends only by a signal.
int batches_command(const BatchesArguments& arguments);

struct ReportArguments {
  std::vector<std::string> runs;
  std::string out;
  bool trace = false;
};
int report_command(const ReportArguments& arguments);

/// `place` is a run folder, or the coordinator's address.
int status_command(const std::string& place);

struct DoctorArguments {
  std::string coordinator;
  std::string interface;
};
int doctor_command(const DoctorArguments& arguments);
int gpu_doctor_command();

}  // namespace paceline::app

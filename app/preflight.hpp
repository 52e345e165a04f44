#pragma once

#include "app/commands.hpp"
#include "app/console.hpp"
#include "train/run_folder.hpp"
#include "transport/file.hpp"

namespace paceline::app {

/// A run that is ready to start. No other can use its folder while this lives.
struct Run {
  train::RunFolder folder;
  File lock;
  train::Setbacks setbacks;  ///< Of the checkpoint that it goes on from.
};

/// Throws Error unless the runtime would take each stage's plan, and its plugin starts.
void require_sound_plans(const train::Job& job);

/// Finds what is wrong with the input before there is a folder or a process to clean up. Then it makes the folder, or
/// readies it to be resumed, and says what is about to happen.
[[nodiscard]] Run prepare_run(const TrainArguments& arguments, const train::Job& job, Console& console);

/// The end of a message about a run that did not finish, with a command to paste into a shell.
[[nodiscard]] std::string how_to_resume(const std::string& program, const train::RunFolder& folder);

}  // namespace paceline::app

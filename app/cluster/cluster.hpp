#pragma once

#include "app/cluster/rendezvous.hpp"
#include "app/commands.hpp"

/// The commands as one task of a cluster's launcher. Each task runs its roles in its own process.
namespace paceline::app {

int train_as_task(const Launch& launch, const TrainArguments& arguments, const train::Job& job);
int doctor_as_task(const Launch& launch, const DoctorArguments& arguments);

}  // namespace paceline::app

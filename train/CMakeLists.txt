find_package(tomlplusplus REQUIRED CONFIG)
find_package(nlohmann_json REQUIRED CONFIG)

paceline_library(train
  SOURCES job/job.cpp job/job_file.cpp job/job_text.cpp job/values.cpp job/nearest.cpp job/settings.cpp job/stages.cpp
    checkpoints.cpp stage_schedule.cpp trainer.cpp problem.cpp progress.cpp run_folder.cpp runner.cpp saved_model.cpp run_writer.cpp
    straggler.cpp training_loop.cpp network_training.cpp training.cpp vote.cpp workloads/factorisation.cpp
    workloads/lasso.cpp workloads/row_workload.cpp workloads/topic_model.cpp workloads/workload_training.cpp
  PUBLIC paceline::runtime paceline::models paceline::readers
  PRIVATE tomlplusplus::tomlplusplus nlohmann_json::nlohmann_json)

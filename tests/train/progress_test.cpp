#include "train/progress.hpp"

#include <gtest/gtest.h>

namespace paceline::train {
namespace {

TEST(JobStatus, CountsAnEvictionOnceWhoeverHearsOfItFirst) {
  for (const bool leader_is_first : {true, false}) {
    const Progress resumed{.total = {.workers_lost = 5}};
    const JobStatus first =
        job_status_of({text_of(WorkerStatus{.progress = resumed, .lost = leader_is_first ? 1U : 0U}),
                       text_of(WorkerStatus{.progress = resumed, .lost = leader_is_first ? 0U : 1U})});
    // The leader brings no status to a cut at which it loads.
    const JobStatus second = job_status_of(
        {"", text_of(WorkerStatus{.progress = first.progress, .lost = 1, .lost_counted = first.lost_counted})});
    EXPECT_EQ(second.progress.value_or(Progress()).total.workers_lost, 6U);
  }
}

}  // namespace
}  // namespace paceline::train

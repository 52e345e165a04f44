#include "train/progress.hpp"

#include <gtest/gtest.h>

namespace paceline::train {
namespace {

TEST(Meeting, CountsAnEvictionOnceWhoeverHearsOfItFirst) {
  for (const bool chief_is_first : {true, false}) {
    const Progress resumed{.total = {.workers_lost = 5}};
    const Meeting first = meeting_of({text_of(Brief{.progress = resumed, .lost = chief_is_first ? 1U : 0U}),
                                      text_of(Brief{.progress = resumed, .lost = chief_is_first ? 0U : 1U})});
    // The chief brings no brief to a cut at which it loads.
    const Meeting second =
        meeting_of({"", text_of(Brief{.progress = first.progress, .lost = 1, .lost_counted = first.lost_counted})});
    EXPECT_EQ(second.progress.value_or(Progress()).total.workers_lost, 6U);
  }
}

}  // namespace
}  // namespace paceline::train

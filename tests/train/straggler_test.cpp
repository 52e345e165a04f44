#include "train/straggler.hpp"

#include <gmock/gmock.h>

namespace paceline::train {
namespace {

using testing::ElementsAre;

std::vector<double> delays_ms(const char* kind, std::uint64_t clock) {
  const Job job{.cluster = {.workers = 3}, .straggler = {kind, 50, 2}};
  return {straggler_delay(job, 0, clock).count(), straggler_delay(job, 1, clock).count(),
          straggler_delay(job, 2, clock).count()};
}

TEST(Straggler, DelaysWhomItsKindSays) {
  EXPECT_THAT(delays_ms("none", 4), ElementsAre(2, 2, 2));
  EXPECT_THAT(delays_ms("fixed", 4), ElementsAre(52, 2, 2));
  EXPECT_THAT(delays_ms("rotating", 4), ElementsAre(2, 52, 2));
  double sum = 0;
  for (std::uint64_t clock = 0; clock < 3000; ++clock) sum += delays_ms("random", clock)[2];
  EXPECT_NEAR(sum / 3000, 2 + 50.0 / 3, 1.5);
}

}  // namespace
}  // namespace paceline::train

#include "runtime/telemetry/event_log.hpp"

#include "tests/support/expect_error.hpp"
#include "tests/support/scratch.hpp"

namespace paceline::test {
namespace {

using namespace std::chrono_literals;

TEST(EventLog, WritesVersionOneAsTheStoredSample) {
  const Scratch scratch;
  EventLog log(scratch.path() / "log", {"worker", 1, 1700000000000000us});
  log.record(EventLog::Step{10us, 0, Clock{4}, 64, 900us, 70us, 2});
  log.record(EventLog::Cut{2000us, Generation{6}, 35us});
  log.record(EventLog::Refusal{3000us, 0, ChunkId{7}, Rank{1}, Clock{5}});
  log.record(EventLog::Traffic{4000us, 5'000'000'000, 6});
  ASSERT_TRUE(log.flush());
  EXPECT_EQ(read_file(scratch.path() / "log"), read_file(in_source("tests/samples/events-v1.jsonl")));
}

TEST(EventLog, ReportsAFileThatCannotBeMade) {
  const Scratch scratch;
  EXPECT_THAT(error_of([&] { return EventLog(scratch.path() / "no/log", {}); }), HasSubstr("no/log"));
}

}  // namespace
}  // namespace paceline::test

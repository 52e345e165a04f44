#include <cmath>
#include <random>

#include "report/log_reader.hpp"
#include "runtime/telemetry/clock_offset.hpp"
#include "tests/support/expect_error.hpp"
#include "tests/support/scratch.hpp"

namespace paceline::test {
namespace {

using namespace std::chrono_literals;

const auto stored_events = in_source("tests/samples/events-v1.jsonl");

TEST(EventLog, WritesVersionOneAsTheStoredSample) {
  const Scratch scratch;
  EventLog log(scratch.path(), {"worker", 1, 0, "node \"1\"", 8, 1700000000000000us}, true);
  log.record(EventLog::Offset{1us, -5s});
  log.record(EventLog::Plan{2us, 0, "ssp", true, 3, "bf16", "tcp", true, 3});
  log.record(EventLog::Fact{3us, "classes", "<script>, b"});
  log.record(EventLog::Span{500us, 950us, 0, ChunkId{7}});
  log.record(EventLog::Step{10us, 0, Clock{4}, 64, 900us, 70us, 2, 20us});
  log.record(EventLog::Step{1000us, 0, Clock{5}, 64, 0us, 50us});
  log.record(EventLog::Pull{1100us, 0, Clock{6}, 40us, 3});
  log.record(EventLog::Metric{1200us, "loss", 0.25, 128});
  log.record(EventLog::Metric{1300us, "loss", NAN, 192});
  log.record(EventLog::Cut{2000us, Epoch{6}, 35us});
  log.record(EventLog::Mark{2100us, "checkpoint"});
  log.record(EventLog::Eviction{2500us, Rank{2}, "lost worker 2"});
  log.record(EventLog::Refusal{3000us, 0, ChunkId{7}, Rank{1}, Clock{5}});
  log.record(EventLog::Traffic{4000us, 5'000'000'000, 6});
  log.record(EventLog::Failure{5000us, "lost shard 0"});
  ASSERT_TRUE(log.close());
  EXPECT_EQ(read_file(scratch.path() / "events/worker-1.jsonl"), read_file(stored_events));
}

TEST(EventLog, TheStoredSampleOpensWhole) {
  const RoleLog log = read_role_log(stored_events, true);
  EXPECT_EQ(log.host, "node \"1\"");
  EXPECT_EQ(log.begin, 1700000000000000us - 5s);
  ASSERT_EQ(log.pauses.size(), 4U);
  EXPECT_EQ(log.pauses[0].begin - log.begin, 930us);
  EXPECT_EQ(log.pauses[0].end - log.begin, 980us);
  EXPECT_EQ(log.plans.at(log.pauses[0].plan), (RoleLog::Plan{"ssp", true, 3, "bf16", "tcp", true}));
  EXPECT_EQ(log.pauses[1].staleness, std::nullopt);
  EXPECT_EQ(log.pauses[2].staleness, 3U);
  EXPECT_EQ(log.facts.at(0).second, "<script>, b");
  EXPECT_EQ(log.spans.at(0).end - log.begin, 950us);
  ASSERT_EQ(log.metrics.size(), 1U);
  EXPECT_EQ(log.metrics[0].value, 0.25);
  EXPECT_EQ(log.marks.at(0).text, "loss was not finite");
  EXPECT_EQ(log.marks.at(2).evicted, Rank{2});
  EXPECT_EQ(log.failure.value_or(RoleLog::Mark()).text, "lost shard 0");
  EXPECT_EQ(log.most_workers, 3U);
  EXPECT_EQ(log.refusals, 1U);
  EXPECT_EQ(log.traffic.at(0).bytes_in, 5'000'000'000U);
}

TEST(EventLog, NeverTakesAnEarlierRolesFileAndKeepsAnyTextReadable) {
  const Scratch scratch;
  const EventLog first(scratch.path(), {"shard", 2, 1}, false);
  EventLog second(scratch.path(), {"shard", 2, 1}, false);
  EXPECT_EQ(second.path().filename(), "shard-2.1+2.jsonl");
  const std::string endless(1 << 20, '\1');
  second.record(EventLog::Fact{0us, endless, endless});
  second.record(EventLog::Mark{0us, "a\xFF\n"});
  ASSERT_TRUE(second.close());
  const RoleLog log = read_role_log(second.path());
  EXPECT_EQ(log.facts.at(0).second.size(), EventLog::max_text_bytes);
  EXPECT_EQ(log.marks.at(0).text, "a\xEF\xBF\xBD\n");
}

TEST(EventLog, ReportsAFileThatCannotBeMade) {
  Scratch scratch;
  EXPECT_THAT(error_of([&] { return EventLog(scratch.write("file", ""), {}, false); }), HasSubstr("file/events"));
}

TEST(EventLog, ALogThatIsCutShortAnywhereStillOpens) {
  Scratch scratch;
  const auto text = read_file(stored_events);
  for (std::size_t size = 0; size < text.size(); ++size) {
    EXPECT_EQ(error_of([&] { return read_role_log(scratch.write("log", text.substr(0, size))); }), "(no error)")
        << size;
  }
}

TEST(EventLog, AFaultIsNamedWithItsLine) {
  Scratch scratch;
  const auto text = read_file(stored_events);
  const auto head = text.substr(0, text.find('\n') + 1);
  const std::vector<std::pair<std::string, std::string>> faults{
      {"a,b", "log:1: this is no line"},
      {"{}\n", "log:1: this is no event log"},
      {R"({"format":"paceline-events","version":2})", "has version 2"},
      {head + "\n\r\n{\"event\":\"cut\",\"at_us\":-1}\n", "log:4: this is no line of an event log: its 'at_us'"},
      {head + R"({"event":"cut","at_us":1,"wait_us":9223372036854775807})", "its 'wait_us'"},
      {head + std::string(50'000, '[') + "\n", "log:2: "},
      {head + std::string(1 << 20, ' '), "longer than 96 KiB"},
      {"\xEF\xBB\xBF" + head + R"({"event":"of a later release","at_us":1})", "(no error)"}};
  for (const auto& fault : faults) {
    std::string skipped;
    const auto error = error_of([&] { skipped = read_role_log(scratch.write("log", fault.first)).first_fault; });
    EXPECT_THAT(skipped.empty() ? error : skipped, HasSubstr(fault.second));
  }
}

TEST(EventLog, BadLinesCostNoOthers) {
  Scratch scratch;
  auto text = read_file(stored_events);
  text.insert(text.find('\n') + 1, "{\"event\":\"pla\n" + std::string(1 << 20, 'x') +
                                       "\n{\"event\":\"plan\",\"at_us\":1,\"table\":0,\"workers\":1}\n");
  const RoleLog log = read_role_log(scratch.write("log", text));
  EXPECT_EQ(log.bad_lines, 3U);
  EXPECT_EQ(log.pauses.size(), read_role_log(stored_events).pauses.size());
  EXPECT_EQ(log.plans, read_role_log(stored_events).plans);
}

TEST(ClockOffset, BetweenTwoClocksOfAHostIsRightWhicheverReadingIsLate) {
  for (int late = 0; late < 12; ++late) {
    auto now = 0us;
    int readings = 0;
    const auto read = [&] { return now += readings++ == late ? 30'000us : 0us; };
    EXPECT_EQ(offset_between(read, [&] { return read() + 5s; }), 5s) << late;
  }
}

TEST(ClockOffset, StaysWithinTheQuickestTripWhateverTheSlowOnesTake) {
  for (const Microseconds truth : {0us, 7us, Microseconds(-3h), Microseconds(2s)}) {
    std::mt19937 random(1);
    ClockOffset offset;
    for (auto asked = 0us; asked < 100s; asked += 1s) {
      const auto trip = [&] { return asked == 3s ? 40us : 40us + Microseconds(random() % 50'000); };
      const auto arrived = asked + trip();
      offset.learn(asked, arrived + truth, arrived + trip());
      if (asked < 3s) continue;
      EXPECT_LE(std::chrono::abs(offset.value() - truth), truth == 0us ? 0us : 42us);
    }
  }
}

}  // namespace
}  // namespace paceline::test

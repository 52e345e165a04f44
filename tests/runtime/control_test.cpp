#include "runtime/wire/control.hpp"

#include <random>

#include "tests/support/expect_error.hpp"

namespace paceline::test {
namespace {

View sample_view() {
  const TableSpec table{"t", {{"w", {3, 4}, 2}}, {AdamW{.lr = 0.5F}, asp(), {Schedule::Kind::step, 1, 2, 3}}, 4096, 5};
  return {Epoch{7}, 3, {Rank{0}, Rank{2}}, {0, 1}, {Clock{9}}, table, Rank{2}, {"a", "", "c"}};
}

TEST(Control, AViewSurvivesTheWire) {
  const auto bytes = encode(Control(sample_view()));
  const Control message = decode_control(bytes);
  EXPECT_EQ(encode(message), bytes);
  const Plan plan = std::get<View>(message).new_table.value_or(TableSpec{}).plan;
  EXPECT_EQ(std::get<AdamW>(plan.rule).lr, 0.5F);
  EXPECT_EQ(plan.consistency.staleness, std::nullopt);
}

TEST(Control, EveryTruncationIsRefused) {
  const auto bytes = encode(Control(sample_view()));
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    ASSERT_THAT(error_of([&] { return decode_control(bytes.substr(0, size)); }), HasSubstr("malformed")) << size;
  }
  EXPECT_THAT(error_of([&] { return decode_control(bytes + "x"); }), HasSubstr("malformed"));
}

TEST(Control, DamageGivesAnErrorOrAPossibleView) {
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    auto bytes = encode(Control(sample_view()));
    bytes[1 + random() % (bytes.size() - 1)] = static_cast<char>(random());
    try {
      const auto view = std::get<View>(decode_control(bytes));
      for (const Rank rank : view.members) ASSERT_LT(rank.value, view.workers);
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 1000);
}

}  // namespace
}  // namespace paceline::test

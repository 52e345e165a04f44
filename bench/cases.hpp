#pragma once

#include <algorithm>
#include <chrono>
#include <exception>
#include <filesystem>
#include <numeric>
#include <vector>

#include <benchmark/benchmark.h>

#include "bench/partner.hpp"

/// Every case checks its result, and throws Error if it is wrong.
namespace paceline::bench {

void register_round_cases(const Site& site, Transport transport);
void register_link_cases(const Site& site, Transport transport);
void register_kernel_cases();
void register_log_cases();
/// `plugin` may be empty.
void register_staleness_cases(const std::filesystem::path& plugin, const std::string& plugin_settings);

// The other ends of those cases.
void play_roles(const Order& order);
void echo(const Order& order);

/// Times each iteration by itself.
class Stopwatch {
 public:
  explicit Stopwatch(std::size_t laps) { laps_us_.reserve(laps); }

  void lap() {
    const auto now = std::chrono::steady_clock::now();
    laps_us_.push_back(std::chrono::duration<double, std::micro>(now - last_).count());
    last_ = now;
  }

  /// Rates go by the wall clock; Google Benchmark's own would go by processor time, and flatter a loop that sleeps.
  void report(benchmark::State& state, std::uint64_t bytes_per_lap) {
    const double mean_us = std::reduce(laps_us_.begin(), laps_us_.end()) / static_cast<double>(laps_us_.size());
    state.counters["gbit_per_s"] = 8e-3 * static_cast<double>(bytes_per_lap) / mean_us;
    std::ranges::sort(laps_us_);
    state.counters["p50_us"] = laps_us_[laps_us_.size() / 2];
    state.counters["p99_us"] = laps_us_[laps_us_.size() * 99 / 100];
  }

 private:
  std::vector<double> laps_us_;
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

inline void rethrow(const std::exception_ptr& failure) {
  if (failure) std::rethrow_exception(failure);
}

}  // namespace paceline::bench

#include <algorithm>
#include <cstdlib>
#include <set>
#include <span>

#include <fmt/ranges.h>

#include "report/account.hpp"
#include "report/phrases.hpp"

namespace paceline {
namespace {

// Of all workers' time. Below these, no setting would gain much.
constexpr double notable_waiting = 0.1;
constexpr double notable_communication = 0.2;
// Of the busiest shard's traffic over the mean.
constexpr double notable_imbalance = 1.5;
constexpr std::size_t max_named = 8;
// With fewer, workers have some steps in which to even out.
constexpr double notable_collectives_per_step = 0.25;
// Of the pushes that a worker has missed, so roughly of its time.
constexpr double notable_very_stale_share = 0.25;

const RoleLog::Plan& plan_with_most(const Account& account, Microseconds TimeSplit::* part) {
  return std::ranges::max_element(account.periods, {}, [part](const auto& period) { return period.time.*part; })->plan;
}

std::string crowding_in(const Account& account) {
  for (const auto& [host, crowd] : account.hosts) {
    if (crowd.cores == 0 || crowd.workers <= crowd.cores) continue;
    return fmt::format(" {} workers share {} core{} on {}, so fewer may do as well.", crowd.workers, crowd.cores,
                       crowd.cores == 1 ? "" : "s", host);
  }
  return "";
}

std::string workers_text(const std::vector<std::uint32_t>& ranks) {
  if (ranks.size() > max_named) return fmt::format("{} workers", ranks.size());
  return fmt::format("worker{} {}", ranks.size() > 1 ? "s" : "", fmt::join(ranks, ", "));
}

std::string compute_per_push(Microseconds compute, std::uint64_t pushes) {
  return time_text(std::chrono::duration<double>(compute) / std::max<double>(static_cast<double>(pushes), 1));
}

// The fewest workers whose share of the blame lies nearer to all of it than to an even share; at most half of them.
std::vector<std::uint32_t> culprits_in(const Account& account, Microseconds waiting) {
  std::vector<std::pair<Microseconds, Rank>> blame;
  blame.reserve(account.workers.size());
  for (const auto& [rank, worker] : account.workers) blame.emplace_back(worker.held_others, rank);
  std::ranges::sort(blame, std::greater());
  std::vector<std::uint32_t> culprits;
  Microseconds theirs{};
  for (const auto& [held, rank] : std::span(blame).first(std::min(blame.size() / 2, max_named))) {
    culprits.push_back(rank.value);
    theirs += held;
    const auto even = static_cast<double>(culprits.size()) / static_cast<double>(blame.size());
    if (theirs < waiting * (1 + even) / 2) continue;
    std::ranges::sort(culprits);
    return culprits;
  }
  return {};
}

Finding blame_some(const Account& account, const std::vector<std::uint32_t>& culprits) {
  Account::Worker slow;  // Each is the sum of a side.
  Account::Worker others;
  Microseconds held{};
  std::set<std::string> hosts;
  for (const auto& [rank, worker] : account.workers) {
    const bool is_slow = std::ranges::binary_search(culprits, rank.value);
    (is_slow ? slow : others).time += worker.time;
    (is_slow ? slow : others).pushes += worker.pushes;
    if (is_slow) hosts.insert(worker.host);
    for (const auto& [awaited, time] : worker.waited_for) {
      if (!is_slow && std::ranges::binary_search(culprits, awaited.value)) held += time;
    }
  }
  return {
      fmt::format("Worker{} {} held the others back.", culprits.size() > 1 ? "s" : "", fmt::join(culprits, ", ")),
      fmt::format("That cost the others {} of their time. A step's compute took {} on {}, against their {}.",
                  percent_text(others.time.share(held)), compute_per_push(slow.time.compute, slow.pushes),
                  fmt::join(hosts, ", "), compute_per_push(others.time.compute, others.pushes)),
      "See what slows it down there, or give it a smaller batch (train.batch_by_worker in a job file). With the "
      "consistency mode asp, the others would go at their own pace; a staleness bound would only put off the wait."};
}

Finding blame_all(const Account& account, Microseconds waiting) {
  const RoleLog::Plan& plan = plan_with_most(account, &TimeSplit::waiting);
  std::string advice = "With the consistency mode asp, no step would wait.";
  if (&plan != &account.periods.back().plan) {
    advice = fmt::format("Most of that was under {}, so switch earlier.", plan.mode);
  } else if (plan.bound == 0U) {
    advice = "The consistency mode ssp, with a staleness of 3, would let them even out.";
  } else if (plan.bound) {
    advice = fmt::format("Raise the staleness from {}, or choose the consistency mode asp.", *plan.bound);
  }
  return {"The workers took turns at being the slowest.",
          fmt::format("They waited for each other for {} of their time, and for no one of them above all.",
                      percent_text(account.time.share(waiting))),
          advice + crowding_in(account)};
}

Finding blame_waiting(const Account& account) {
  const auto waiting = account.time.waiting - account.awaiting_evictions;
  if (account.awaiting_evictions > waiting) {
    return {
        "The job stood still until a lost worker was evicted.",
        fmt::format("That took {} of the workers' time.", percent_text(account.time.share(account.awaiting_evictions))),
        "A worker that freezes is noticed only after a timeout. With the consistency mode asp, the others go on "
        "meanwhile."};
  }
  const auto culprits = culprits_in(account, waiting);
  Finding finding = culprits.empty() ? blame_all(account, waiting) : blame_some(account, culprits);
  if (2 * account.waiting_at_cuts > account.time.waiting) {
    finding.advice =
        "Most of that was where all workers meet, as to evaluate or to save. Meet less often, share "
        "that work out, and end each stretch of training by the job's samples, not by each worker's own.";
  }
  return finding;
}

std::string imbalance_in(const Account& account) {
  double total = 0;
  std::pair<double, std::uint32_t> busiest;
  for (const auto& [rank, shard] : account.shards) {
    total += shard.bytes_in + shard.bytes_out;
    busiest = std::max(busiest, {shard.bytes_in + shard.bytes_out, rank});
  }
  if (busiest.first * static_cast<double>(account.shards.size()) <= notable_imbalance * total) return "";
  return fmt::format(" Shard {} carried {} of the traffic.", busiest.second, percent_text(busiest.first / total));
}

Finding blame_communication(const Account& account) {
  const RoleLog::Plan& plan = plan_with_most(account, &TimeSplit::communication);
  std::string advice = "A larger batch or local steps would exchange less often.";
  if (plan.is_remote) {
    advice += " On a slow link, streaming-diloco with int4 hides that behind the computing.";
    if (plan.compression == "none" && plan.mode != "allreduce" && plan.mode != "gossip")
      advice = "Set compression to bf16, int8 or top-k. " + advice;
    if (!account.shards.empty() && account.shards.size() < account.hosts.size()) {
      advice += " A shard on each host would spread the traffic.";
    }
  } else if (plan.transport == "tcp") {
    advice = "Within one host, the transport shm is faster than tcp. " + advice;
  }
  return {"Communication held this run back.",
          fmt::format("Pushing, updating and pulling over {} took {} of the workers' time.{}", plan.transport,
                      percent_text(account.time.share(account.time.communication)), imbalance_in(account)),
          advice + crowding_in(account)};
}

// Workers cannot tell that wait from communication.
std::optional<Finding> blame_frozen_shard(const Account& account) {
  const auto worst =
      std::ranges::max_element(account.shards, {}, [](const auto& entry) { return entry.second.frozen; });
  if (worst == account.shards.end() || account.length.count() == 0) return std::nullopt;
  const auto& [rank, shard] = *worst;
  const double share = std::min(std::chrono::duration<double>(shard.frozen) / account.length, 1.0);
  if (share < std::max(notable_waiting, account.time.share(account.time.communication) / 2)) return std::nullopt;
  return Finding{fmt::format("Shard {} held the workers back.", rank),
                 fmt::format("It stood still for {} of the run, on {}.", percent_text(share), shard.host),
                 "See whether its process was stopped, or its host was swapping or overloaded."};
}

// The PyTorch wrapper records how many the script makes. Ones that nobody waits for leave the workers free to drift.
std::optional<Finding> blame_collectives(const Account& account) {
  const auto fact =
      std::ranges::find(account.facts, "collectives per step", [](const auto& each) { return each.first; });
  const double per_step = fact == account.facts.end() ? 0 : std::strtod(fact->second.c_str(), nullptr);
  if (!(per_step >= notable_collectives_per_step) || account.workers.size() < 2) return std::nullopt;
  std::uint64_t in_step = 0;
  std::uint64_t apart = 0;
  for (const auto& [lag, reads] : account.reads_by_staleness) (lag <= 1 + 1 / per_step ? in_step : apart) += reads;
  if (10 * apart > in_step) return std::nullopt;
  const RoleLog::Plan& plan = account.periods.back().plan;
  return Finding{
      "The script's own collectives kept the workers in lockstep.",
      fmt::format(
          "It made {:g} a step. There all wait for the slowest, and this report can only count that as compute.",
          per_step),
      fmt::format(
          "Make calls such as all_reduce() of the loss or barrier() only now and then, and use no SyncBatchNorm. {}",
          plan.bound == 0U ? "The report can then tell who is slow."
                           : fmt::format("Until then, {} gains nothing over bsp.", plan.mode))};
}

std::optional<std::string> staleness_warning(const Account& account) {
  std::vector<std::uint32_t> stale;
  std::uint64_t most = 0;
  for (const auto& [rank, worker] : account.workers) {
    const auto notable = notable_very_stale_share * static_cast<double>(worker.pushes_missed);
    if (static_cast<double>(worker.pushes_missed_when_very_stale) <= notable) continue;
    stale.push_back(rank.value);
    most = std::max(most, worker.most_pushes_missed);
  }
  if (stale.empty()) return std::nullopt;
  return fmt::format(
      "Warning: staleness was far above what the defaults have been shown for. Pushes of {} came up to {} updates "
      "after their read, against about {} in the studies. Compare the model with one from bsp; a lower staleness bound "
      "or fewer workers would lessen it.",
      workers_text(stale), count_text(most), studied_staleness);
}

Finding main_finding(const Account& account) {
  const TimeSplit& time = account.time;
  if (account.periods.empty())
    return {"No step was recorded.", "The run ended before its first, or has yet to take it."};
  if (account.unlogged_workers > 0) {
    return {"Some workers left no event log here.",
            fmt::format("Without those {}, waiting cannot be told from communication.", account.unlogged_workers),
            "Give every worker the same run folder, on a disk that all hosts see; or copy their logs into events/, "
            "and make the report again."};
  }
  if (auto frozen = blame_frozen_shard(account)) return *std::move(frozen);
  const bool waits = time.share(time.waiting) >= notable_waiting;
  const bool communicates = time.share(time.communication) >= notable_communication;
  if (waits && (!communicates || time.waiting >= time.communication)) return blame_waiting(account);
  if (auto lockstep = blame_collectives(account)) return *std::move(lockstep);
  if (communicates) return blame_communication(account);
  return {"Nothing held this run back.",
          fmt::format("The workers computed for {} of their time.", percent_text(time.share(time.compute))),
          crowding_in(account).empty() ? "More or faster workers would speed it up." : "More cores would speed it up."};
}

std::vector<std::string> incidents_in(const Account& account) {
  std::vector<std::string> incidents;
  for (std::size_t index = 1; index < std::min(account.periods.size(), max_named); ++index) {
    const auto& before = account.periods[index - 1];
    const auto& after = account.periods[index];
    incidents.push_back(fmt::format("After {} it switched from {} to {}, and waiting went from {} of the time to {}.",
                                    time_text(after.begin), before.plan.mode, after.plan.mode,
                                    percent_text(before.time.share(before.time.waiting)),
                                    percent_text(after.time.share(after.time.waiting))));
  }
  std::vector<std::uint32_t> lost;
  for (const auto& [rank, worker] : account.workers) {
    if (worker.is_lost) lost.push_back(rank.value);
  }
  if (!lost.empty()) incidents.push_back(fmt::format("It lost {}.", workers_text(lost)));
  std::size_t named = 0;
  for (const auto& [rank, shard] : account.shards) {
    if (shard.frozen.count() == 0 || ++named > max_named) continue;
    incidents.push_back(fmt::format("Shard {} was frozen for {}.", rank, time_text(shard.frozen)));
  }
  for (const auto& cause :
       std::span(account.earlier_failures).first(std::min(account.earlier_failures.size(), max_named))) {
    incidents.push_back(fmt::format("It started again after a failure: {}.", cause));
  }
  if (account.bad_lines > 0) incidents.push_back(warning_of_bad_lines(account));
  if (auto warning = staleness_warning(account)) incidents.push_back(*std::move(warning));
  if (account.refusals > 0) {
    incidents.push_back(fmt::format("Chunks dropped for not being finite: {}.", count_text(account.refusals)));
  }
  return incidents;
}

}  // namespace

std::string warning_of_bad_lines(const Account& account) {
  return fmt::format("Lines of the event logs that could not be read, and are left out: {}. The first is {}.",
                     count_text(account.bad_lines), account.first_fault);
}

Finding verdict_on(const Account& account) {
  Finding finding = main_finding(account);
  finding.incidents = incidents_in(account);
  if (!account.failure) return finding;
  finding.incidents.push_back(fmt::format("Until then: {} {}", finding.headline, finding.evidence));
  return {"The run failed.", *account.failure, "", finding.incidents};
}

}  // namespace paceline

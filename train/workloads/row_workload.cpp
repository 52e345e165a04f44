#include "train/workloads/row_workload.hpp"

#include <algorithm>
#include <numeric>
#include <thread>

#include <boost/crc.hpp>
#include <paceline/run_on.hpp>

#include "base/errors.hpp"
#include "train/training_loop.hpp"

namespace paceline::train {
namespace {

// The leader holds a few copies of both tables.
constexpr std::size_t max_table_values = std::size_t{1} << 31;
constexpr std::size_t values_per_push = std::size_t{1} << 22;

template <class Element>
std::vector<Element>& values_of(SparseState& state) {
  if constexpr (std::is_integral_v<Element>) {
    return state.integers;
  } else {
    return state.floats;
  }
}

template <class Element>
std::span<Element> whole_table(SparseState& state, RowCount count, bool is_new) {
  auto& values = values_of<Element>(state);
  std::vector<RowKey> keys(count.rows);
  std::iota(keys.begin(), keys.end(), 0);
  if (is_new) {
    state = {count.width, std::move(keys)};
    values.resize(count.rows * count.width);
  } else if (state.keys != keys || values.size() != count.rows * count.width) {
    throw input_error("the checkpoint's tables do not fit this job's data");
  }
  return values;
}

std::mt19937_64 generator_of(const Job& job, std::uint64_t place, std::uint64_t clock) {
  const auto seed = static_cast<std::uint64_t>(job.train.seed);
  std::seed_seq words{seed, seed >> 32, place, clock};
  return std::mt19937_64(words);
}

}  // namespace

template <RowElement Element>
void RowWorkload<Element>::set_tables(RowCount shared, RowCount own, std::string_view remedy) {
  if (const auto values = shared.rows * shared.width + own.rows * own.width; values > max_table_values) {
    throw input_error("the model would have {} numbers, but the limit is {}; lower {}", values, max_table_values,
                      remedy);
  }
  shared_count_ = shared;
  own_count_ = own;
  slots_.resize(shared.rows);
}

template <RowElement Element>
void RowWorkload<Element>::repair(SparseState& shared, SparseState& own) const {
  const bool is_new = own.keys.empty();
  const auto shared_values = whole_table<Element>(shared, shared_count_, is_new);
  const auto own_values = whole_table<Element>(own, own_count_, is_new);
  Random random = generator_of(job_, 0, 0);
  if (is_new) start(shared_values, own_values, random);
  derive_shared(shared_values, own_values);
}

template <RowElement Element>
awaitable<void> RowWorkload<Element>::declare(Worker& worker, Consistency consistency) {
  const RowSpec shared{.width = shared_count_.width,
                       .cache_bytes = static_cast<std::uint64_t>(job_.cluster.cache_bytes)};
  const RowSpec own{.width = own_count_.width, .cache_bytes = 0};
  tables_.push_back(co_await worker.sparse<Element>(table_name, shared, Add(), consistency));
  tables_.push_back(co_await worker.sparse<Element>(own_table_name, own, Add(), asp()));
}

template <RowElement Element>
awaitable<void> RowWorkload<Element>::take_part(Share share, std::size_t batch, boost::asio::thread_pool& compute) {
  share_ = share;
  co_await run_on(compute, [&, clock = clocks()] {
    part_.clear();
    own_.keys.clear();
    choose_part(share, part_, own_.keys);
    Random random = generator_of(job_, share.place + 1, 0);
    for (auto left = part_.size(); left > 1; --left) std::swap(part_[left - 1], part_[random() % left]);
    cursor_ = part_.empty() ? 0 : clock * std::min(batch, part_.size()) % part_.size();
    own_.now.resize(own_.keys.size() * own_count_.width);
  });
  const auto rows_per_read = values_per_push / own_count_.width + 1;
  for (std::size_t first = 0; first < own_.keys.size(); first += rows_per_read) {
    const auto keys = std::span(own_.keys).subspan(first, std::min(rows_per_read, own_.keys.size() - first));
    co_await tables_.back().read_rows(keys,
                                      own_rows().subspan(first * own_count_.width, keys.size() * own_count_.width));
  }
  co_await run_on(compute, [this] { own_.as_read = own_.now; });
}

template <RowElement Element>
void RowWorkload<Element>::want(RowKey key) {
  if (slots_[key] != 0) return;
  shared_.keys.push_back(key);
  slots_[key] = static_cast<std::uint32_t>(shared_.keys.size());
}

template <RowElement Element>
awaitable<Workload::Stride> RowWorkload<Element>::step(Moment moment, boost::asio::thread_pool& compute) {
  co_await run_on(compute, [&] {
    batch_.resize(std::min(moment.batch, part_.size()));
    for (auto& item : batch_) item = part_[std::exchange(cursor_, (cursor_ + 1) % part_.size())];
    for (const RowKey key : shared_.keys) slots_[key] = 0;
    shared_.keys.clear();
    if (!batch_.empty()) list_rows(batch_);
    shared_.as_read.resize(shared_.keys.size() * shared_count_.width);
  });
  const SparseTable<Element> table = tables_.front();
  auto start = Time::now();
  co_await table.read_rows(shared_.keys, shared_.as_read);
  const double read_seconds = seconds_since(start);
  co_await run_on(compute, [&, clock = clocks()] {
    std::this_thread::sleep_for(moment.delay);
    shared_.now = shared_.as_read;
    Random random = generator_of(job_, share_.place + 1, clock + 1);
    if (!batch_.empty()) learn(batch_, moment.rate_factor, random);
    take_changes(shared_, shared_count_.width, 0, shared_.keys.size());
  });
  start = Time::now();
  table.inc_rows(changed_keys_, changes_);
  const ClockResult result = co_await table.clock(batch_.size());
  co_return Stride{result, read_seconds + seconds_since(start)};
}

// Adding a difference of floats may miss by a bit, which a second push makes good. So a cut changes no result.
template <RowElement Element>
awaitable<std::uint64_t> RowWorkload<Element>::write_part_back(boost::asio::thread_pool& compute) {
  std::uint64_t bytes = 0;
  const auto rows_per_push = values_per_push / own_count_.width + 1;
  for (std::size_t first = 0; first < own_.keys.size(); first += rows_per_push) {
    for (int attempt = 0; attempt < 2; ++attempt) {
      co_await run_on(compute, [&] { take_changes(own_, own_count_.width, first, rows_per_push); });
      if (changed_keys_.empty()) break;
      tables_.back().inc_rows(changed_keys_, changes_);
      const ClockResult result = co_await tables_.back().clock(0);
      bytes += result.bytes_pushed;
    }
  }
  co_return bytes;
}

template <RowElement Element>
void RowWorkload<Element>::take_changes(Rows& rows, std::size_t width, std::size_t first, std::size_t count) {
  changed_keys_.clear();
  changes_.clear();
  for (auto row = first; row < std::min(first + count, rows.keys.size()); ++row) {
    const auto now = std::span(rows.now).subspan(row * width, width);
    const auto before = std::span(rows.as_read).subspan(row * width, width);
    if (std::ranges::equal(now, before)) continue;
    changed_keys_.push_back(rows.keys[row]);
    changes_.resize(changes_.size() + width);
    const auto change = std::span(changes_).last(width);
    for (std::size_t at = 0; at < width; ++at) {
      change[at] = now[at] - before[at];
      before[at] += change[at];
    }
  }
}

template class RowWorkload<float>;
template class RowWorkload<std::int32_t>;

std::string checksum_of(std::span<const std::byte> bytes) {
  boost::crc_32_type checksum;
  checksum.process_bytes(bytes.data(), bytes.size());
  return fmt::format("{:08x}", checksum.checksum());
}

void write_lines(const std::filesystem::path& path, std::span<const std::string> lines) {
  replace_file(path, [&](std::ostream& file) {
    for (const auto& line : lines) file << line << '\n';
  });
}

std::unique_ptr<Workload> make_workload(const Job& job, const LogSink& log) {
  if (job.model.name == "mf") return make_factorisation(job, log);
  return job.model.name == "lda" ? make_topic_model(job, log) : make_lasso(job, log);
}

}  // namespace paceline::train

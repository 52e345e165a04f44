#include "runtime/subscriber/subscriber_role.hpp"

#include "runtime/partition/records.hpp"

namespace paceline {
namespace {

// Of one answer with chunks, which a shard gathers between two updates.
constexpr std::size_t chunks_reply_bytes = std::size_t{2} << 20;
constexpr std::chrono::milliseconds first_patience{50};

void make_row_major(const TensorShape& tensor, float* values) {
  const std::vector<float> stored(values, values + tensor.count());
  std::vector<std::size_t> index(tensor.shape.size());
  for (std::size_t to = 0, from = 0; to < stored.size(); ++to) {
    values[to] = stored[from];
    for (auto axis = index.size(); axis-- > 0;) {
      from += tensor.strides[axis];
      if (++index[axis] < tensor.shape[axis]) break;
      from -= std::exchange(index[axis], 0) * tensor.strides[axis];
    }
  }
}

}  // namespace

awaitable<Subscriber> SubscriberRole::connect(Environment environment, Options options,
                                              std::vector<std::string> names) {
  options.run_folder.clear();
  const auto role = std::make_shared<SubscriberRole>(std::move(environment), std::move(options), std::move(names));
  co_await role->start(role->find_table());
  co_return Subscriber(role);
}

awaitable<void> SubscriberRole::read_rows(std::span<const RowKey> keys, std::span<std::byte> rows, bool are_integers) {
  if (!spec().rows) throw input_error("table '{}' is dense, and has no rows; pull its weights", spec().name);
  const RowShape shape = spec().rows.value_or(RowShape());
  if (are_integers != shape.holds_integers)
    throw input_error("table '{}' holds {}", spec().name, shape.holds_integers ? "integers" : "floats");
  if (rows.size() != keys.size() * shape.width * sizeof(float)) {
    throw input_error("table '{}' has a width of {}, so {} keys need {} values, not {}", spec().name, shape.width,
                      keys.size(), keys.size() * shape.width, rows.size() / sizeof(float));
  }
  if (keys.size() > max_subscriber_rows(shape)) {
    throw input_error("a read of table '{}' has {} keys, and the limit is {}; read them in several calls", spec().name,
                      keys.size(), max_subscriber_rows(shape));
  }
  begin_read();
  const std::function<awaitable<bool>(Attempt&)> read = [&](Attempt& attempt) { return try_rows(attempt, keys, rows); };
  co_await or_abort(retry(read));
}

awaitable<bool> SubscriberRole::pull() {
  if (spec().rows) throw input_error("table '{}' is sparse; read its rows by their keys", spec().name);
  begin_read();
  const Version before = held_;
  const std::function<awaitable<bool>(Attempt&)> read = [this](Attempt& attempt) { return try_weights(attempt); };
  co_await or_abort(retry(read));
  co_return before.epoch != held_.epoch || before.clocks != held_.clocks || before.losses != held_.losses;
}

std::span<const float> SubscriberRole::weights(const std::string& tensor) const {
  if (held_.epoch == Epoch() || spec().rows)
    throw input_error("there are no weights of table '{}' before a pull", spec().name);
  if (!spans_.contains(tensor)) throw input_error("table '{}' has no tensor '{}'", spec().name, tensor);
  return std::span(weights_).subspan(spans_.at(tensor).first, spans_.at(tensor).second);
}

void SubscriberRole::begin_read() {
  if (const auto& error = failure()) throw Error(*error);
  if (std::exchange(is_reading_, true))
    throw input_error("a subscriber does one read at a time; make one for each thread");
  read_began_ = uptime();
}

awaitable<void> SubscriberRole::retry(std::function<awaitable<bool>(Attempt&)> read) {
  while (true) {
    Attempt attempt;
    attempt.primaries = co_await primaries();
    attempt.range = partitions();
    attempt.version.losses = losses();
    if (!attempt.primaries.empty() && co_await read(attempt)) {
      held_ = std::move(attempt.version);
      break;
    }
    if (uptime() - read_began_ > options().timeouts.wait) {
      throw running_error("table '{}' had no whole version for {:g} s; look at its job, or raise the wait timeout",
                          spec().name, seconds(options().timeouts.wait));
    }
    if (!attempt.primaries.empty() && losses() == attempt.version.losses) release(attempt);
    co_await find_table_again();
  }
  replies_.clear();
  is_reading_ = false;
}

// With no keys, one partition still says the version.
awaitable<bool> SubscriberRole::try_rows(Attempt& attempt, std::span<const RowKey> keys, std::span<std::byte> rows) {
  const auto place_of = [&](RowKey key) { return static_cast<std::uint32_t>(shard_of(key, attempt.range.count)); };
  if (keys.empty()) attempt.keys[0];
  for (const RowKey key : keys) attempt.keys[place_of(key)].push_back(key);
  if (!co_await agree(attempt, spec().plan.consistency.in_rounds)) co_return false;
  const auto width = spec().rows.value_or(RowShape()).width;
  std::vector<const float*> next(attempt.range.count);
  for (const auto& [place, own] : attempt.keys) {
    const auto& values = replies_.at(attempt.range.first + place).values;
    if (values.size() != own.size() * width) throw running_error("a shard sent a malformed batch of rows");
    next[place] = values.data();
  }
  for (std::size_t at = 0; at < keys.size(); ++at) {
    const float*& row = next[place_of(keys[at])];
    std::memcpy(&rows[at * width * sizeof(float)], std::exchange(row, row + width), width * sizeof(float));
  }
  co_return true;
}

awaitable<bool> SubscriberRole::try_weights(Attempt& attempt) {
  const Layout layout(spec(), attempt.range.count);
  for (const Chunk& chunk : layout.chunks) attempt.keys[chunk.owner];
  if (!co_await agree(attempt, true)) co_return false;
  const Version& version = attempt.version;
  if (version.epoch != held_.epoch || version.clocks != held_.clocks || version.losses != held_.losses) {
    incoming_.resize(layout.bytes / sizeof(float));
    if (!co_await fetch_chunks(attempt, layout, incoming_)) co_return false;
    for (const TensorShape& tensor : spec().tensors) {
      if (!tensor.strides.empty()) make_row_major(tensor, &incoming_[layout.tensor_spans.at(tensor.name).first]);
    }
    std::swap(weights_, incoming_);
    spans_ = layout.tensor_spans;
  }
  release(attempt);
  co_return true;
}

// A shard keeps only a few versions for its subscribers.
void SubscriberRole::release(const Attempt& attempt) {
  for (const auto& [place, keys] : attempt.keys)
    attempt.primaries[place]->send(ChunksRequest{0, attempt.range.first + place, 0});
}

awaitable<bool> SubscriberRole::fetch_chunks(Attempt& attempt, const Layout& layout, std::vector<float>& to) {
  std::map<std::uint32_t, std::deque<const Chunk*>> left;
  for (const Chunk& chunk : layout.chunks) left[chunk.owner].push_back(&chunk);
  const auto most = std::max<std::size_t>(chunks_reply_bytes / spec().chunk_bytes, 1);
  while (!left.empty()) {
    ++request_id_;
    replies_.clear();
    for (const auto& [place, chunks] : left) {
      const auto count = static_cast<std::uint32_t>(std::min(chunks.size(), most));
      attempt.primaries[place]->send(ChunksRequest{request_id_, attempt.range.first + place, count});
    }
    const Result result = co_await await_replies(attempt, left.size(), true, Duration::max());
    if (result != Result::whole) co_return false;
    for (auto& [place, chunks] : left) {
      std::span<const float> values = replies_.at(attempt.range.first + place).values;
      for (auto count = std::min(chunks.size(), most); count > 0; --count, chunks.pop_front()) {
        const Chunk& chunk = *chunks.front();
        if (values.size() < chunk.count) throw running_error("a shard sent a malformed chunk");
        std::ranges::copy(values.first(chunk.count), to.begin() + static_cast<std::ptrdiff_t>(chunk.offset));
        values = values.subspan(chunk.count);
      }
    }
    std::erase_if(left, [](const auto& entry) { return entry.second.empty(); });
  }
  co_return true;
}

// It first takes what each partition has. If those differ, it asks all for a version a little ahead of the highest.
// A worker's margin grows while it outruns the requests. One that never comes so far costs a wait, and all margins.
awaitable<bool> SubscriberRole::agree(Attempt& attempt, bool needs_one_version) {
  Version& version = attempt.version;
  Result result = Result::missed;
  for (Duration patience = first_patience; uptime() - read_began_ <= options().timeouts.wait;) {
    result = co_await ask_for(attempt, std::nullopt, Duration::max());
    if (result == Result::failed) co_return false;
    const VersionReply& first = replies_.begin()->second;
    version.epoch = first.epoch;
    version.clocks = first.highest;
    for (const auto& [partition, reply] : replies_) {
      if (needs_one_version && (reply.epoch != first.epoch || reply.highest != first.highest)) result = Result::missed;
      for (const auto& [worker, clock] : reply.highest) {
        Clock& known = version.clocks.try_emplace(worker, clock).first->second;
        known = needs_one_version ? std::max(known, clock) : std::min(known, clock);
      }
    }
    if (result == Result::whole) break;
    if (std::exchange(margins_epoch_, version.epoch) != version.epoch) margins_.clear();
    for (auto& [worker, clock] : version.clocks) clock = clock + margins_[worker];
    result = co_await ask_for(attempt, version.clocks, patience);
    if (result == Result::failed) co_return false;
    if (result == Result::whole) {
      for (auto& [worker, margin] : margins_) margin -= (margin + 3) / 4;
      break;
    }
    if (result == Result::late) {
      margins_.clear();
      patience *= 2;
      continue;
    }
    const auto missed = std::ranges::find(replies_, VersionReply::Outcome::missed,
                                          [](const auto& each) { return each.second.outcome; });
    for (const auto& [worker, clock] : missed->second.highest) {
      const Clock asked = version.clocks[worker];
      if (missed->second.epoch == version.epoch && clock > asked)
        margins_[worker] += margins_[worker] + clock.value - asked.value;
    }
  }
  if (result != Result::whole) co_return false;
  version.complete_before = replies_.begin()->second.complete_before;
  for (const auto& [partition, reply] : replies_)
    version.complete_before = std::min(version.complete_before, reply.complete_before);
  co_return true;
}

awaitable<SubscriberRole::Result> SubscriberRole::ask_for(Attempt& attempt, std::optional<VersionVector> version,
                                                          Duration patience) {
  ++request_id_;
  replies_.clear();
  for (const auto& [place, keys] : attempt.keys) {
    if (losses() != attempt.version.losses) break;
    attempt.primaries[place]->send(
        VersionRequest{request_id_, attempt.range.first + place, table_index(), attempt.version.epoch, version, keys});
  }
  return await_replies(attempt, attempt.keys.size(), version.has_value(), patience);
}

awaitable<SubscriberRole::Result> SubscriberRole::await_replies(const Attempt& attempt, std::size_t count,
                                                                bool stops_at_miss, Duration patience) {
  const auto has = [this](VersionReply::Outcome outcome) {
    return std::ranges::any_of(replies_, [outcome](const auto& each) { return each.second.outcome == outcome; });
  };
  const auto has_failed = [&] { return losses() != attempt.version.losses || has(VersionReply::Outcome::unavailable); };
  const auto start = uptime();
  co_await until([&] {
    return has_failed() || replies_.size() == count || (stops_at_miss && has(VersionReply::Outcome::missed)) ||
           uptime() - start > patience;
  });
  if (has_failed()) co_return Result::failed;
  if (has(VersionReply::Outcome::missed)) co_return Result::missed;
  co_return replies_.size() == count ? Result::whole : Result::late;
}

void SubscriberRole::on_reply(VersionReply reply) {
  if (reply.id == request_id_ && is_reading_) replies_[reply.partition] = std::move(reply);
}

}  // namespace paceline

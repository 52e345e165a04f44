#include "runtime/client/gossip_route.hpp"

#include <algorithm>
#include <numeric>

#include "kernels/update.hpp"
#include "runtime/client/worker_role.hpp"

namespace paceline {
namespace {

// A peer's inbox has room for so many offers and as many answers, so an answer never waits behind an offer for good.
constexpr std::uint32_t widest_gossip_window = max_slots / 2;
// A difference of such values is lost in the rounding of the largest floats, so adding it cannot overflow.
constexpr float largest_mixed = 0x1p100F;

std::span<const float> as_floats(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const float*>(bytes.data()), bytes.size() / sizeof(float)};
}

}  // namespace

GossipRoute::GossipRoute(WorkerTable& table, std::shared_ptr<Arena> replica)
    : table_(table),
      replica_(std::move(replica)),
      members_(table.role().view().members),
      place_(table.role().group().place()),
      graph_(static_cast<std::uint32_t>(members_.size()), place_),
      chunks_(table.layout().chunks),
      reduction_(table, 0),
      window_(std::min(
          {table.spec().window != 0 ? table.spec().window : max_slots, widest_gossip_window, samples_chunk() + 1})),
      buffer_bytes_(round_up(std::max(largest_bytes(chunks_), members_.size() * sizeof(std::uint64_t)), 64)),
      buffers_(Arena::allocate((graph_.peers().size() + 1) * window_ * buffer_bytes_, Sharing::read)),
      samples_(members_.size()),
      refused_(chunks_.size()),
      offers_(make_buffers(0)) {}

std::vector<GossipRoute::Buffer> GossipRoute::make_buffers(std::size_t set) {
  std::vector<Buffer> buffers(window_);
  for (std::size_t at = 0; at < buffers.size(); ++at) {
    buffers[at].route = this;
    buffers[at].memory = buffers_->span().subspan((set * window_ + at) * buffer_bytes_, buffer_bytes_);
  }
  return buffers;
}

// The lower ranks come first, and those are dialled. So no two wait for each other.
awaitable<void> GossipRoute::open() {
  for (const auto place : graph_.peers()) {
    Peer* peer = co_await table_.role().link_to(members_[place]);
    peer->link().prepare(*buffers_);
    peer->link().open_inbox(lane_of_table(table_.index()), {2 * window_, buffer_bytes_});
    neighbours_.emplace(place, Neighbour{peer, make_buffers(neighbours_.size() + 1)});
  }
}

// One push stands for a P-th of a round, and a change to one replica moves their mean a P-th as far.
void GossipRoute::on_ready(std::uint32_t chunk, std::uint64_t used) {
  const bool is_step = pushes(table_.request().operation);
  bool refused = false;
  if (is_step) {
    const auto workers = table_.role().group().live_workers();
    const Partial own = reduction_.own_part(chunk, used, refused);
    refused |= !reduction_.conclude(chunk, {&own, 1}, {.members = workers, .weight = static_cast<double>(workers)});
  }
  refused_[chunk] = refused;
  if (--unready_ > 0) return;
  if (is_step) take_turn();
  is_ending_step_ = true;
  advance();
}

// A turn that cannot be taken yet is kept, since skipping could leave out the same peer every time.
void GossipRoute::take_turn() {
  const ChunkRequest& request = table_.request();
  samples_[place_] += request.samples;
  if (request.calls_cut != 0) cut_due_in_ = request.epoch;
  ++age_;
  const auto place = graph_.partner(turn_);
  if (place && is_exchanging()) return;
  ++turn_;
  if (!place) return;
  partner_ = &neighbours_.at(*place);
  age_ = offered_ = 0;
}

bool GossipRoute::is_gone(const Neighbour& neighbour) const {
  return neighbour.peer->ended() || table_.role().ending();
}

// Not for a partner that is frozen, which the job takes much longer to give up.
bool GossipRoute::must_wait() const {
  const auto bound = table_.spec().plan.consistency.staleness;
  return is_exchanging() && pushes(table_.request().operation) && bound && age_ >= *bound &&
         !partner_->peer->is_silent(table_.role().options().timeouts.silence);
}

GossipRoute::Buffer* GossipRoute::free_among(std::vector<Buffer>& buffers) {
  const auto found =
      std::ranges::find_if(buffers, [](const Buffer& each) { return !each.notes.busy && !each.offered; });
  return found != buffers.end() ? &*found : nullptr;
}

// Does all that can be done now.
void GossipRoute::advance() {
  for (auto& [place, neighbour] : neighbours_) {
    for (auto& offers = neighbour.offers; !offers.empty(); offers.pop_front()) {
      if (is_gone(neighbour)) continue;
      Buffer* buffer = free_among(neighbour.answers);
      if (buffer == nullptr) break;
      answer(neighbour, offers.front().first, offers.front().second.bytes(), *buffer);
    }
  }
  for (; is_exchanging() && !is_gone(*partner_) && offered_ <= chunks_.size(); ++offered_) {
    Buffer* buffer = free_among(offers_);
    if (buffer == nullptr) break;
    const auto chunk = offered_ == 0 ? samples_chunk() : offered_ - 1;
    buffer->offered = chunk;
    std::ranges::copy(values_of(chunk), buffer->memory.data);
    send(*partner_, chunk, false, *buffer, values_of(chunk).size());
  }
  const auto is_unanswered = [](const Buffer& buffer) { return buffer.offered.has_value(); };
  if (is_exchanging() &&
      (is_gone(*partner_) || (offered_ > chunks_.size() && std::ranges::none_of(offers_, is_unanswered)))) {
    partner_ = nullptr;
    for (Buffer& buffer : offers_) buffer.offered.reset();
    table_.role().notify();
  }
  if (is_ending_step_ && !must_wait()) end_step();
}

std::span<std::byte> GossipRoute::values_of(std::uint32_t chunk) {
  if (chunk == samples_chunk()) return std::as_writable_bytes(std::span(samples_));
  return replica_->span().subspan(chunks_[chunk].offset_bytes(), chunks_[chunk].bytes()).view();
}

void GossipRoute::send(Neighbour& to, std::uint32_t chunk, bool is_answer, Buffer& buffer, std::size_t bytes) {
  const GossipMessage message{cut_due_in_, ChunkId{chunk}, is_answer ? 1U : 0U};
  bytes_sent_ += bytes;
  to.peer->link().lend(Header::of(lane_of_table(table_.index()), message), buffer.memory.subspan(0, bytes), buffer);
}

void GossipRoute::on_message(Peer& peer, const Header& header, Lease lease) {
  const auto message = header.as<GossipMessage>();
  const auto chunk = message.chunk.value;
  const auto from = std::ranges::find(neighbours_, &peer, [](const auto& entry) { return entry.second.peer; });
  if (from == neighbours_.end() || chunk > samples_chunk()) throw out_of_turn();
  const auto payload = lease.bytes();
  const bool declines = message.is_answer != 0 && payload.empty() && chunk != samples_chunk();
  if ((payload.size() != values_of(chunk).size() && !declines) ||
      reinterpret_cast<std::uintptr_t>(payload.data()) % alignof(float) != 0) {
    throw running_error("it sent a malformed chunk");
  }
  cut_due_in_ = std::max(cut_due_in_, message.cut_due_in);
  if (chunk == samples_chunk()) take_samples(payload);
  if (message.is_answer == 0) {
    from->second.offers.emplace_back(chunk, std::move(lease));
  } else {
    take_answer(from->second, chunk, payload);
    lease.drop();
  }
  advance();
}

// While our own offer of the chunk is out, half of the replica is promised to that peer, and only the other half is
// mixed. Otherwise two workers that offer at once would swap their values, and a third could make them overshoot.
void GossipRoute::answer(Neighbour& to, std::uint32_t chunk, std::span<const std::byte> offer, Buffer& buffer) {
  if (chunk == samples_chunk()) {
    std::ranges::copy(values_of(chunk), buffer.memory.data);
    return send(to, chunk, true, buffer, offer.size());
  }
  const float* theirs = as_floats(offer).data();
  const auto promised = std::ranges::find(offers_, chunk, &Buffer::offered);
  std::array<kernels::Term, 3> terms{{{as_floats(values_of(chunk)).data(), 0.5F}, {theirs, -0.5F}}};
  if (promised != offers_.end())
    terms = {{terms[0], {theirs, -0.25F}, {as_floats(promised->memory.view()).data(), -0.25F}}};
  auto* difference = reinterpret_cast<float*>(buffer.memory.data);
  const float peak = kernels::update(
      kernels::SumStep{},
      {std::span(terms).first(promised != offers_.end() ? 3 : 2), difference, difference, {}, chunks_[chunk].count});
  const bool mixes = peak <= largest_mixed;
  if (mixes) add(chunk, difference, -1);
  send(to, chunk, true, buffer, mixes ? offer.size() : 0);
}

void GossipRoute::take_answer(const Neighbour& from, std::uint32_t chunk, std::span<const std::byte> difference) {
  const auto offer = std::ranges::find(offers_, chunk, &Buffer::offered);
  if (table_.role().ending()) return;
  if (&from != partner_ || offer == offers_.end()) throw out_of_turn();
  offer->offered.reset();
  if (is_ending_step_) table_.note_progress();
  if (chunk == samples_chunk() || difference.empty()) return;
  if (!(kernels::peak(as_floats(difference)) <= largest_mixed)) throw running_error("it sent a malformed chunk");
  add(chunk, as_floats(difference).data(), 1);
}

void GossipRoute::add(std::uint32_t chunk, const float* difference, float sign) {
  DensePartition& partition = *table_.dense_partition();
  partition.preserve(chunk);
  float* values = replica_->floats() + chunks_[chunk].offset;
  const kernels::Term term{difference, sign};
  partition.updater().raise_peak(
      chunk, kernels::update(kernels::AddStep{}, {{&term, 1}, values, values, {}, chunks_[chunk].count}));
}

void GossipRoute::take_samples(std::span<const std::byte> counts) {
  for (std::size_t place = 0; place < samples_.size(); ++place) {
    std::uint64_t count = 0;
    std::memcpy(&count, &counts[place * sizeof count], sizeof count);
    samples_[place] = std::max(samples_[place], count);
  }
}

std::uint64_t GossipRoute::known_samples() const { return std::reduce(samples_.begin(), samples_.end()); }

void GossipRoute::end_step() {
  is_ending_step_ = false;
  const ChunkRequest& request = table_.request();
  const auto known = known_samples();
  WorkerTable::Outcome outcome{.position = request.position + known - std::exchange(counted_, known),
                               .staleness = is_exchanging() ? age_ : 0,
                               .cut_due = cut_due_in_ == request.epoch};
  if (pushes(request.operation)) table_.count_bytes(std::exchange(bytes_sent_, 0));
  for (std::uint32_t chunk = 0; chunk < chunks_.size(); ++chunk) {
    if (request.operation != Operation::push) {
      std::ranges::copy(values_of(chunk), table_.chunk_weights(chunk).data);
      table_.chunk_changed(chunk);
    }
    outcome.refused = refused_[chunk];
    table_.chunk_done(chunk, outcome);
  }
}

std::map<Rank, std::uint64_t> GossipRoute::samples_to_report() const {
  std::map<Rank, std::uint64_t> samples;
  for (std::uint32_t place = 0; place < members_.size(); ++place) {
    const bool is_near = place == place_ || neighbours_.contains(place);
    if (samples_[place] > 0 && is_near) samples[members_[place]] = samples_[place];
  }
  return samples;
}

// Steps go on at once. The cut only gives the survivors their full number of peers again.
void GossipRoute::on_eviction(Rank rank) {
  WorkerRole& role = table_.role();
  role.call_cut();
  const auto place = static_cast<std::size_t>(std::ranges::find(members_, rank) - members_.begin());
  if (place == members_.size() || role.group().survivors().front() != members_[place_]) return;
  role.log(Severity::warning,
           fmt::format("gossip goes on without worker {} and its replica of table '{}'. Lost with it are its steps "
                       "after {} samples since the last cut, and the part of the last few before that it had not "
                       "passed on",
                       rank.value, table_.spec().name, samples_[place]));
}

std::string GossipRoute::awaited() const { return is_exchanging() ? partner_->peer->name() : "itself"; }

}  // namespace paceline

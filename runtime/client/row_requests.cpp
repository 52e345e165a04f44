#include "runtime/client/row_requests.hpp"

#include <algorithm>

#include "runtime/wire/role.hpp"

namespace paceline {

void RowRequests::link(std::size_t shard, Peer& peer) {
  const auto source = [this, shard](float* buffer) { return write_piece(shards_[shard], buffer); };
  shards_[shard].channel = std::make_unique<RowChannel>(peer, lane_, format_.window, source);
}

// A read goes on where its answers ended, and a push is sent again whole.
void RowRequests::unlink(std::size_t shard) {
  if (!is_linked(shard)) return;
  std::erase_if(closed_, [](const auto& channel) { return channel->is_idle(); });
  closed_.emplace_back(std::move(shards_[shard].channel))->close();
  for (Part& part : shards_[shard].parts) {
    part.sent = part.answered;
    part.is_sending = part.is_resent = true;
  }
}

RowRequests::Ticket RowRequests::start(Request request, std::span<const std::size_t> places, bool to_all) {
  auto ticket = std::make_shared<Request>(std::move(request));
  std::vector<std::vector<std::size_t>> by_shard(shards());
  for (const auto place : places) {
    const RowKey key = ticket->push != nullptr ? key_of((*ticket->push)[place]) : ticket->keys[place];
    by_shard[shard_of(key, shards())].push_back(place);
  }
  for (std::size_t shard = 0; shard < shards(); ++shard) {
    if (by_shard[shard].empty() && !to_all) continue;
    ++ticket->open_shards;
    shards_[shard].parts.push_back({ticket, std::move(by_shard[shard])});
    if (is_linked(shard)) pump(shard);
  }
  return ticket;
}

std::optional<RowChannel::Piece> RowRequests::write_piece(Shard& shard, float* buffer) const {
  const auto part = std::ranges::find_if(shard.parts, &Part::is_sending);
  if (part == shard.parts.end() || !may_send_()) return std::nullopt;
  const Request& request = *part->request;
  const auto end = std::min(part->places.size(), part->sent + rows_per_piece());
  float* record = buffer;
  for (; part->sent < end; ++part->sent) {
    const auto place = part->places[part->sent];
    if (request.push != nullptr) {
      record = std::copy_n((*request.push)[place], format_.pushed_floats(), record);
      continue;
    }
    std::memcpy(record, &request.keys[place], sizeof(RowKey));
    record += key_floats;
  }
  part->is_sending = end < part->places.size();
  RowChannel::Piece piece{request.message, static_cast<std::size_t>(record - buffer) * sizeof(float)};
  piece.message.is_last = part->is_sending ? 0 : 1;
  piece.message.is_resent = part->is_resent ? 1 : 0;
  return piece;
}

bool RowRequests::on_answer(std::size_t shard, const Peer& peer, const RowMessage& answer,
                            std::span<const std::byte> rows) {
  if (shard >= shards() || shards_[shard].parts.empty()) throw out_of_turn();
  Part& part = shards_[shard].parts.front();
  const Ticket request = part.request;
  const bool is_read = request->push == nullptr;
  const auto count = is_read ? std::min(part.sent - part.answered, rows_per_piece()) : 0;
  if (answer.kind != request->message.kind || answer.epoch != request->message.epoch || (!is_read && part.is_sending) ||
      rows.size() != count * format_.row_bytes()) {
    throw out_of_turn();
  }
  request->on_answer(peer, answer, std::span(part.places).subspan(part.answered, count), rows.data());
  shards_[shard].rows_stored = answer.rows_stored;
  part.answered += count;
  if (is_read && part.answered < part.places.size()) return false;
  shards_[shard].parts.pop_front();
  return --request->open_shards == 0;
}

std::size_t RowRequests::awaited_shard() const {
  const auto owes = [](const Shard& shard) { return !shard.parts.empty(); };
  return static_cast<std::size_t>(std::ranges::find_if(shards_, owes) - shards_.begin());
}

std::uint64_t RowRequests::rows_stored() const {
  std::uint64_t total = 0;
  for (const Shard& shard : shards_) total += shard.rows_stored;
  return total;
}

}  // namespace paceline

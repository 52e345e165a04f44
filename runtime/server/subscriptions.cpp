#include "runtime/server/subscriptions.hpp"

#include <ranges>

namespace paceline {
namespace {

void send_when_backed_up(Replica& replica, const std::weak_ptr<Peer>& subscriber, VersionReply reply) {
  replica.when_backed_up([subscriber, bytes = std::make_shared<const std::string>(encode(std::move(reply)))] {
    if (const auto peer = subscriber.lock()) peer->send(bytes);
  });
}

bool has_passed(const VersionVector& highest, const VersionVector& wanted) {
  return !std::ranges::equal(highest, wanted, [](const auto& now, const auto& then) {
    return now.first == then.first && now.second <= then.second;
  });
}

}  // namespace

void Subscriptions::add(Peer& subscriber) {
  subscriber.identify({RoleKind::client}, subscriber.link().info().remote_host);
  subscribers_[&subscriber];
}

void Subscriptions::drop(Peer& subscriber) {
  subscribers_.erase(&subscriber);
  subscriber.cut(running_error("it no longer subscribes"));
}

void Subscriptions::drop_all() {
  while (!subscribers_.empty()) drop(*subscribers_.begin()->first);
}

void Subscriptions::on_message(Peer& subscriber, Control message) {
  if (const auto* wanted = std::get_if<DirectoryRequest>(&message)) return subscriber.send(directory(*wanted));
  if (auto* version = std::get_if<VersionRequest>(&message)) return on_request(subscriber, std::move(*version));
  if (const auto* chunks = std::get_if<ChunksRequest>(&message)) return on_request(subscriber, *chunks);
  throw out_of_turn();
}

Directory Subscriptions::directory(const DirectoryRequest& request) const {
  Directory result{.placement = placement_, .partitions = shard_.view.partitions};
  for (const TableSpec& table : shard_.tables) result.tables.push_back(table.name);
  for (const auto& name : request.names) {
    const auto found = std::ranges::find(shard_.tables, name, &TableSpec::name);
    if (found != shard_.tables.end() && !result.wanted) result.wanted = *found;
  }
  result.has_trained = !result.wanted && std::ranges::any_of(replicas_ | std::views::values, &Replica::has_trained);
  return result;
}

std::pair<Replica*, ServedTable*> Subscriptions::find(std::uint32_t partition, std::uint32_t table) const {
  const auto found = replicas_.find(partition);
  if (found == replicas_.end()) return {};
  return {found->second.get(), found->second->readable(table)};
}

void Subscriptions::on_request(Peer& subscriber, VersionRequest request) {
  auto& readings = subscribers_.at(&subscriber);
  readings.erase(request.partition);
  const auto found = find(request.partition, request.table);
  Replica* replica = found.first;
  ServedTable* table = found.second;
  VersionReply reply{request.id, request.partition};
  if (table == nullptr || !replica->is_settled() || replica->members().empty() || !table->captures().has_room())
    return subscriber.send(reply);
  const auto rows = std::dynamic_pointer_cast<RowStore>(table->partition());
  if (rows && request.keys.size() > max_subscriber_rows(rows->format().shape)) throw out_of_turn();
  if (!table->captures().has_chunks()) throw out_of_turn();
  reply.outcome = VersionReply::Outcome::missed;
  reply.epoch = replica->epoch();
  reply.highest = table->captures().highest(replica->members());
  if (request.version && (request.epoch != reply.epoch || has_passed(reply.highest, *request.version)))
    return subscriber.send(reply);
  // The table calls this, and so outlives it.
  const auto on_end = [=, keys = std::move(request.keys), peer = subscriber.weak()](const Captures::Capture& capture) {
    VersionReply answer = reply;
    if (capture.state == Captures::Capture::State::whole) {
      answer.outcome = VersionReply::Outcome::whole;
      answer.complete_before = table->captures().complete_before(capture.version);
      answer.values.resize(rows ? keys.size() * rows->format().shape.width : 0);
      if (rows) rows->read(std::as_bytes(std::span(keys)), answer.values.data());
    }
    send_when_backed_up(*replica, peer, std::move(answer));
  };
  const auto capture = table->captures().begin(request.version.value_or(reply.highest), on_end);
  const bool waits = capture->state == Captures::Capture::State::waiting;
  if (waits && !request.version) return subscriber.send(reply);
  if (waits || !rows) readings[request.partition] = {request.table, capture};
}

void Subscriptions::on_request(Peer& subscriber, const ChunksRequest& request) {
  auto& readings = subscribers_.at(&subscriber);
  if (request.chunks == 0) return (void)readings.erase(request.partition);
  VersionReply reply{request.id, request.partition};
  const auto reading = readings.find(request.partition);
  if (reading == readings.end()) return subscriber.send(reply);
  const auto [replica, table] = find(request.partition, reading->second.table);
  if (table == nullptr || !table->captures().take(*reading->second.capture, request.chunks, reply.values))
    return subscriber.send(reply);
  reply.outcome = VersionReply::Outcome::whole;
  send_when_backed_up(*replica, subscriber.weak(), std::move(reply));
}

}  // namespace paceline

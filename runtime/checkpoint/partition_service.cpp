#include "runtime/checkpoint/partition_service.hpp"

#include <list>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>

#include "runtime/checkpoint/file.hpp"

namespace paceline {

struct PartitionService::Pinned {
  // While it writes a part, only an answer's few bytes cross the link, so it takes more at a time.
  Reply take(const ExportRequest& wanted) {
    constexpr std::uint64_t most_bytes = std::uint64_t{8} << 20;
    Reply reply;
    for (auto& [table, each] : exports) {
      each.is_being_read = true;
      if (wanted.changed_within.contains(table)) each.skip_older_than(wanted.changed_within.at(table));
    }
    for (std::uint64_t bytes = 0;
         !exports.empty() && bytes < (part ? most_bytes : std::min(wanted.bytes, most_bytes));) {
      auto source = std::ranges::find_if(exports, [](const auto& each) { return each.second.has_backlog(); });
      if (source == exports.end()) source = exports.begin();
      auto block = source->second.next();
      const bool is_done = source->second.is_done();
      if (is_done) exports.erase(source);
      if (!block && !is_done) break;
      if (!block) continue;
      const auto* dense = std::get_if<DenseBlock>(&*block);
      bytes += dense != nullptr ? sizeof *dense + dense->values.size() * sizeof(float) : block_bytes;
      reply.blocks.push_back(std::move(*block));
    }
    reply.is_final = exports.empty();
    return reply;
  }

  std::list<std::pair<std::uint32_t, Partition::Export>> exports;  // With their tables.
  bool is_writing = false;
  std::optional<std::filesystem::path> path;  // Empty if the draft cannot be seen from here.
  std::unique_ptr<CheckpointWriter> part;
};

std::shared_ptr<Partition> PartitionService::partition(std::uint32_t table, bool is_retired, bool is_backup) const {
  if (is_retired && retired.contains({table, is_backup})) return retired.at({table, is_backup});
  const Copies copies = is_retired ? Copies() : find_(table);
  if (copies.empty()) throw running_error("it has no such partition");
  return copies.front();
}

// A part that is being written keeps its Pinned alive, but must hold no push back.
void PartitionService::unpin(Rank worker, std::optional<std::uint64_t> pin) {
  std::erase_if(pins_, [&](const auto& entry) {
    const bool goes = entry.first == std::pair(worker, pin.value_or(entry.first.second));
    if (goes) entry.second->exports.clear();
    return goes;
  });
}

void PartitionService::serve(const Caller& caller, const Request& request) try {
  Reply reply;
  if (const auto* pin = std::get_if<PinRequest>(&request)) {
    const auto pinned = std::make_shared<Pinned>();
    for (const auto table : pin->tables) {
      const auto source = partition(table, pin->retired, false);
      pinned->exports.emplace_back(table, source);
      reply.times[table] = source->time();
    }
    for (const auto table : pin->backups) pinned->exports.emplace_back(table, partition(table, true, true));
    pins_[{caller.rank, pin->pin}] = pinned;
  } else if (const auto* wanted = std::get_if<ExportRequest>(&request)) {
    if (!pins_.contains({caller.rank, wanted->pin})) return caller.reply({.is_lost = true});
    const auto pinned = pins_.at({caller.rank, wanted->pin});
    if (std::exchange(pinned->is_writing, !wanted->draft.empty())) throw out_of_turn();
    reply = pinned->take(*wanted);
    if (pinned->is_writing) {
      auto writing = write_part(role_.shared_from_this(), pinned, wanted->draft, std::move(reply), caller);
      return boost::asio::co_spawn(role_.loop(), std::move(writing), boost::asio::detached);
    }
  } else if (const auto* gone = std::get_if<Unpin>(&request)) {
    unpin(caller.rank, gone->pin);
  } else {
    reply = change(request);
  }
  caller.reply(std::move(reply));
} catch (const std::exception& error) {
  caller.reply({.error = error.what()});
}

Reply PartitionService::change(const Request& request) try {
  Reply reply;
  if (const auto* restart = std::get_if<Restart>(&request); restart != nullptr && restart->resets) {
    for (const auto& copy : find_(restart->table)) copy->reset();
  } else if (const auto* install = std::get_if<Install>(&request)) {
    const Copies copies = find_(install->table);
    if (copies.empty()) throw running_error("it has no such partition");
    for (const auto& copy : copies) reply.number += copy->install(install->block);
  }
  return reply;
} catch (const std::exception& error) {
  return {.error = error.what()};
}

awaitable<void> PartitionService::write_part(std::shared_ptr<Role> role, std::shared_ptr<Pinned> pinned,
                                             std::string draft, Reply reply, Caller caller) {
  const auto link = caller.peer.lock();
  const auto owner = caller.is_relayed ? fmt::format("worker-{}", role->options().rank)
                                       : fmt::format("shard-{}", link ? link->partition : 0);
  try {
    co_await role->offload([&] {
      if (!pinned->path) pinned->path = CheckpointDraft::part_beside(draft, owner);
      if (pinned->path->empty()) return;
      if (!pinned->part) pinned->part = std::make_unique<CheckpointWriter>(*pinned->path, Snapshot(), true);
      pinned->part->add(std::exchange(reply.blocks, {}));
      if (!reply.is_final) return;
      reply.number = pinned->part->finish({});
      reply.texts = {pinned->path->filename().string()};
    });
  } catch (const std::exception& error) {
    reply = {.error = error.what()};
  }
  pinned->is_writing = false;
  if (!role->ending()) caller.reply(std::move(reply));
}

}  // namespace paceline

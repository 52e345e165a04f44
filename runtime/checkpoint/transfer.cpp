#include "runtime/checkpoint/transfer.hpp"

#include <ranges>

#include <boost/asio/post.hpp>
#include <boost/asio/use_awaitable.hpp>

#include "runtime/partition/dense_partition.hpp"
#include "runtime/partition/row_format.hpp"

namespace paceline {
namespace {

// Enough to keep a link busy.
constexpr std::size_t blocks_in_flight = 32;

}  // namespace

std::vector<Identity> PlacedTable::sources(bool residuals) const {
  auto all = is_replicated(spec) && !has_diverged ? std::vector{owners.front()} : owners;
  if (residuals && is_compressed(spec.plan)) all.insert(all.end(), members.begin(), members.end());
  return all;
}

PinnedTables::~PinnedTables() {
  boost::asio::post(role_->loop(), [role = role_, &router = router_, id = id_, owners = std::move(owners_)] {
    for (const auto& owner : owners) router.start(owner.first, Unpin{id});
  });
}

awaitable<void> PinnedTables::pin(std::vector<PlacedTable> tables, bool retired) {
  for (const PlacedTable& table : tables) {
    const TableSpec& spec = table.spec;
    for (const Identity& owner : table.sources(!retired)) owners_[owner].tables.push_back(table.index);
    for (const Identity& backup : table.backups) owners_[backup].backups.push_back(table.index);
    if (spec.rows) {
      const RowFormat format(spec);
      SparseState& rows = outline.sparse_tables[spec.name] = {
          .width = format.shape.width, .clock = table.clock.value, .samples = table.samples};
      for (const Slot& slot : format.slots) rows.slots[slot.name];
      sparse_[spec.name] = {table.index, {format.shape.expire_after}};
    } else {
      TableState& state = outline.tables[spec.name] = {.clock = table.clock.value, .samples = table.samples};
      for (const auto& tensor : spec.tensors) state.tensors[tensor.name].shape = tensor.shape;
    }
  }
  std::vector<Router::Ticket> tickets;
  tickets.reserve(owners_.size());
  for (const auto& [owner, wanted] : owners_)
    tickets.push_back(router_.start(owner, PinRequest{id_, wanted.tables, retired, wanted.backups}));
  for (const auto& ticket : tickets) {
    const Reply reply = co_await router_.finish(ticket);
    for (auto& [index, table] : sparse_ | std::views::values) {
      if (reply.times.contains(index)) table.partitions.push_back(reply.times.at(index));
    }
  }
}

awaitable<void> PinnedTables::extend_chain(CheckpointDraft& draft, std::function<Contents()> last) {
  std::map<std::string, Chain::Table> tables;
  for (const auto& [name, table] : sparse_) tables[name] = table.second;
  Chain& chain = chain_.emplace();
  co_await role_->offload([&] { chain = next_chain(draft.file().parent_path(), last(), std::move(tables)); });
  draft.keep(chain.part_names());
  if (chain.earlier.empty()) co_return;
  for (const auto& [name, table] : sparse_) changed_within_[table.first] = chain.earlier.back().clocks_since.at(name);
}

// Each owner has one request at a time, and all work side by side.
awaitable<std::optional<Reply>> PinnedTables::next(std::string draft) {
  const auto blocks = std::clamp<std::size_t>(4 * blocks_in_flight / std::max<std::size_t>(owners_.size(), 1), 1, 4);
  const ExportRequest request{id_, blocks * block_bytes, draft, changed_within_};
  if (!std::exchange(has_begun_, true)) {
    for (const auto& owner : owners_) exporting_.push_back(router_.start(owner.first, request));
  }
  if (exporting_.empty()) co_return std::nullopt;
  Reply reply = co_await router_.finish(exporting_.front());
  if (!reply.is_final) exporting_.push_back(router_.start(exporting_.front()->callee, request));
  exporting_.pop_front();
  co_return reply;
}

awaitable<Snapshot> PinnedTables::snapshot(Snapshot spare) {
  SnapshotBuilder builder(outline, std::move(spare));
  while (true) {
    const auto reply = co_await next();
    if (!reply) break;
    co_await role_->offload([&] {
      for (const Block& block : reply->blocks) builder.add(block);
    });
  }
  Snapshot whole;
  co_await role_->offload([&] { whole = builder.finish(); });
  co_return whole;
}

// A manifest is replaced by the next, so in a chain the blocks that come here go to a part too.
awaitable<void> PinnedTables::write(std::filesystem::path file, std::string draft) {
  std::unique_ptr<CheckpointWriter> writer;
  std::unique_ptr<CheckpointWriter> own_part;
  std::filesystem::path own_path;
  Contents contents{.chain = chain_.value_or(Chain())};
  co_await role_->offload([&] { writer = std::make_unique<CheckpointWriter>(file, outline, true); });
  while (true) {
    const auto reply = co_await next(draft);
    if (!reply) break;
    for (const auto& name : reply->texts) contents.parts.push_back({name, reply->number});
    if (reply->blocks.empty()) continue;
    co_await role_->offload([&] {
      if (chain_ && !own_part) {
        own_path = CheckpointDraft::part_beside(draft, "writer");
        own_part = std::make_unique<CheckpointWriter>(own_path, Snapshot(), true);
      }
      (chain_ ? own_part : writer)->add(reply->blocks);
    });
  }
  co_await role_->offload([&] {
    if (own_part) contents.parts.push_back({own_path.filename(), own_part->finish({})});
    writer->finish(contents);
  });
}

awaitable<void> PinnedTables::save(std::filesystem::path path, SaveAs form) {
  std::unique_ptr<CheckpointDraft> draft;
  std::exception_ptr failure;
  co_await role_->offload([&] { draft = std::make_unique<CheckpointDraft>(path, form != SaveAs::file); });
  try {
    if (form == SaveAs::chain) co_await extend_chain(*draft, [&] { return contents_of(path); });
    co_await write(draft->file(), draft->beside());
  } catch (const Error& error) {
    const auto cause = fmt::format("cannot write the checkpoint {}: {}", path.string(), error.what());
    failure = dynamic_cast<const PeerLost*>(&error) != nullptr
                  ? std::make_exception_ptr(PeerLost(cause))
                  : std::make_exception_ptr(Error(cause, Error::Kind::running, error.outcome()));
  }
  co_await role_->offload([&] {  // Removing a large file takes its time too.
    const auto ending = std::move(draft);
    if (!failure) ending->commit();
  });
  if (failure) std::rethrow_exception(failure);
}

Installer::Installer(Router& router, std::vector<PlacedTable> tables) : router_(router), tables_(std::move(tables)) {
  for (const PlacedTable& table : tables_) {
    const auto& owners = table.owners;
    auto& holders = holders_[table.index];
    const bool all_own_it = is_replicated(table.spec);
    const bool has_backups = has_ring_backups(table.spec, owners.size());
    if (all_own_it) holders = {owners};
    for (std::size_t place = 0; !all_own_it && place < owners.size(); ++place) {
      holders.push_back({owners[place]});
      if (has_backups) holders.back().push_back(owners[(place + 1) % owners.size()]);
    }
    layouts_.try_emplace(table.index, table.spec, holders.size());
  }
}

void Installer::send(const PlacedTable& table, const std::vector<Identity>& owners, Request request) {
  for (auto& ticket : router_.start(owners, std::move(request))) sent_.emplace_back(&table, std::move(ticket));
}

awaitable<void> Installer::restart(Reset reset) {
  for (const PlacedTable& table : tables_) {
    const bool on_ring = table.spec.plan.consistency.on_ring;
    const Restart for_owners{table.index, table.samples, true};
    for (std::size_t shard = 0; !on_ring && shard < table.owners.size(); ++shard)
      send(table, {table.owners[shard]}, for_owners);
    if (table.spec.rows) continue;
    send(table, table.members,
         on_ring ? for_owners : Restart{table.index, table.samples, reset == Reset::residuals_too});
  }
  return finish();
}

awaitable<void> Installer::add(Block block) {
  const auto table =
      std::ranges::find_if(tables_, [&](const PlacedTable& each) { return each.spec.name == table_of(block); });
  const auto* dense = std::get_if<DenseBlock>(&block);
  if (table != tables_.end() && table->spec.rows.has_value() != (dense != nullptr)) {
    dense != nullptr ? add_dense(*table, *dense) : add_rows(*table, std::get<RowBlock>(block).rows);
  }
  return finish(blocks_in_flight);
}

void Installer::add_dense(const PlacedTable& table, const DenseBlock& block) {
  if (block.slot.starts_with(residual_slot)) {
    const auto is_owner = [&](const Identity& member) {
      return block.slot.substr(residual_slot.size()) == std::to_string(member.rank);
    };
    const auto owner = std::ranges::find_if(table.members, is_owner);
    if (is_compressed(table.spec.plan) && owner != table.members.end())
      send(table, {*owner}, Install{table.index, block});
    return;
  }
  const Layout& layout = layouts_.at(table.index);
  for (const auto& place : layout.overlaps(block)) {
    const float* values = &block.values[place.in_block];
    DenseBlock piece{block.table, block.tensor,
                     block.slot,  block.offset + place.in_block,
                     block.steps, {values, values + place.count}};
    send(table, holders_.at(table.index)[layout.chunks[place.chunk].owner], Install{table.index, std::move(piece)});
  }
}

void Installer::add_rows(const PlacedTable& table, const SparseState& rows) {
  const RowFormat format(table.spec);
  std::vector<float> record(format.stored_floats());
  std::map<std::size_t, SparseState> by_shard;
  for (std::size_t place = 0; place < rows.keys.size(); ++place) {
    std::memcpy(record.data(), &rows.keys[place], sizeof(RowKey));
    format.write_record(rows, place, record.data());
    SparseState& own = by_shard[shard_of(rows.keys[place], table.owners.size())];
    format.append(record.data(), own);
    if (!rows.ages.empty()) own.ages.push_back(rows.ages[place]);
  }
  for (std::size_t place = 0; place < rows.counts.keys.size(); ++place) {
    PushCounts& own = by_shard[shard_of(rows.counts.keys[place], table.owners.size())].counts;
    own.keys.push_back(rows.counts.keys[place]);
    own.pushes.push_back(rows.counts.pushes[place]);
    own.ages.push_back(rows.counts.ages[place]);
  }
  for (auto& [shard, own] : by_shard) {
    own.width = rows.width;
    send(table, {table.owners[shard]}, Install{table.index, RowBlock{table.spec.name, std::move(own)}});
  }
}

awaitable<void> Installer::finish(std::size_t unanswered) {
  for (; sent_.size() > unanswered; sent_.pop_front()) {
    const auto [table, ticket] = sent_.front();
    const Reply reply = co_await router_.finish(ticket);
    if (reply.number > 0) left_out_[table] = {ticket->callee.rank, left_out_[table].second + reply.number};
  }
  if (unanswered > 0 || left_out_.empty()) co_return;
  const auto [shard, rows] = left_out_.begin()->second;
  throw no_room_error(left_out_.begin()->first->spec, router_.name_of(shard), rows);
}

awaitable<void> install(Router& router, std::vector<PlacedTable> tables, const SavedState& saved) {
  Installer installer(router, as_saved(std::move(tables), *saved.outline));
  co_await installer.restart(Installer::Reset::residuals_too);
  BlockSource source;
  for (bool has_more = true; has_more;) {
    std::vector<Block> blocks;
    const auto take = [&] {
      if (!source) source = saved.blocks();
      while (has_more && blocks.size() < blocks_in_flight / 2) {
        auto block = source();
        has_more = block.has_value();
        if (block) blocks.push_back(std::move(*block));
      }
    };
    // Only files need a thread. After a process's first, the C library locks in every call, which small steps feel.
    if (saved.has_values) take();
    auto pause = saved.has_values ? boost::asio::post(router.role().loop(), boost::asio::use_awaitable)
                                  : router.role().offload(take);
    co_await std::move(pause);
    for (Block& block : blocks) co_await installer.add(std::move(block));
  }
  co_await installer.finish();
}

std::vector<PlacedTable> as_saved(std::vector<PlacedTable> tables, const Snapshot& outline) {
  std::vector<PlacedTable> found;
  for (PlacedTable& table : tables) {
    const auto take = [&](const auto& states) {
      if (!states.contains(table.spec.name)) return;
      std::tie(table.clock.value, table.samples) =
          std::tie(states.at(table.spec.name).clock, states.at(table.spec.name).samples);
      found.push_back(std::move(table));
    };
    table.spec.rows ? take(outline.sparse_tables) : take(outline.tables);
  }
  return found;
}

}  // namespace paceline

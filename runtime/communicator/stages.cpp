#include "runtime/communicator/stages.hpp"

#include <algorithm>

#include "runtime/communicator/transfers.hpp"
#include "transport/arena.hpp"

namespace paceline::communication {
namespace {

// Below this, the further stages cost more than the bytes that they save.
constexpr std::size_t least_staged_bytes = std::size_t{32} << 10;

// A host's mean of integers would be cut off, and its sum of fp16 could overflow where the whole sum does not.
bool suits_stages(kernels::DataType type, kernels::ReduceOp op) {
  using enum kernels::ReduceOp;
  return op == mean ? type <= kernels::DataType::bf16 : type != kernels::DataType::f16 || (op != sum && op != product);
}

struct GridPlace {
  GridPlace(const HostGrid& grid, std::uint32_t rank) {
    while (!std::ranges::binary_search(grid[host], rank)) ++host;
    slice = static_cast<std::uint32_t>(std::ranges::lower_bound(grid[host], rank) - grid[host].begin());
  }

  std::uint32_t host = 0;
  std::uint32_t slice = 0;
};

class StagePlanner {
 public:
  StagePlanner(const Request& request, std::uint32_t rank, const HostGrid& grid, std::vector<std::byte>& scratch)
      : request_(request), grid_(grid), own_(grid, rank), local_(grid[own_.host]), scratch_(scratch) {
    for (const auto& host : grid) across_.push_back(host[own_.slice]);
  }

  std::vector<Stage> all_reduce() {
    const auto slices = slices_of_output();
    const ByteSpan own = slices[own_.slice];
    add(local_, Request::Kind::reduce_scatter, slices, {own});
    add(across_, Request::Kind::all_reduce, {}, {own});
    add(local_, Request::Kind::exchange, std::vector(local_.size(), own), slices);
    return std::move(stages_);
  }

  std::vector<Stage> reduce() {
    const GridPlace root(grid_, request_.root);
    auto slices = slices_of_output();
    scratch_.resize(slices[own_.slice].size());
    add(local_, Request::Kind::reduce_scatter, slices, {scratch_});
    add(across_, Request::Kind::reduce, {}, {scratch_}, root.host);
    if (own_.host != root.host) return std::move(stages_);
    std::vector<ByteSpan> to_root(local_.size());
    to_root[root.slice] = scratch_;
    if (own_.slice != root.slice) std::ranges::fill(slices, ByteSpan());
    add(local_, Request::Kind::exchange, to_root, slices);
    return std::move(stages_);
  }

  std::vector<Stage> reduce_scatter() {
    std::size_t bytes = 0;
    for (const auto rank : across_) bytes += round_up(request_.inputs[rank].size(), block_alignment);
    scratch_.resize(bytes);
    std::vector<ByteSpan> partial;
    std::byte* place = scratch_.data();
    for (const auto& host : grid_) {
      std::vector<ByteSpan> inputs(host.size());
      std::ranges::transform(host, inputs.begin(), [this](auto rank) { return request_.inputs[rank]; });
      partial.emplace_back(place, inputs[own_.slice].size());
      place += round_up(partial.back().size(), block_alignment);
      add(local_, Request::Kind::reduce_scatter, inputs, {partial.back()});
    }
    add(across_, Request::Kind::reduce_scatter, partial, request_.outputs);
    return std::move(stages_);
  }

 private:
  [[nodiscard]] std::vector<ByteSpan> slices_of_output() const {
    std::vector<ByteSpan> slices(local_.size());
    for (std::size_t at = 0; at < slices.size(); ++at) slices[at] = block_of(request_.outputs[0], at, slices.size());
    return slices;
  }

  void add(const std::vector<std::uint32_t>& ranks, Request::Kind kind, std::vector<ByteSpan> inputs,
           std::vector<ByteSpan> outputs, std::uint32_t root = 0) {
    Stage& stage = stages_.emplace_back();
    stage.request.kind = kind;
    stage.request.inputs = std::move(inputs);
    stage.request.outputs = std::move(outputs);
    stage.request.root = root;
    stage.ranks = ranks;
  }

  const Request& request_;
  const HostGrid& grid_;
  GridPlace own_;
  const std::vector<std::uint32_t>& local_;
  std::vector<std::uint32_t> across_;
  std::vector<std::byte>& scratch_;
  std::vector<Stage> stages_;
};

}  // namespace

HostGrid grid_of(const std::vector<std::string>& hosts) {
  HostGrid grid;
  for (std::uint32_t rank = 0; rank < hosts.size(); ++rank) {
    const auto known = std::ranges::find(grid, hosts[rank], [&](const auto& ranks) { return hosts[ranks[0]]; });
    (known != grid.end() ? *known : grid.emplace_back()).push_back(rank);
  }
  const auto is_alike = [&](const auto& ranks) { return ranks.size() > 1 && ranks.size() == grid[0].size(); };
  return grid.size() > 1 && std::ranges::all_of(grid, is_alike) ? grid : HostGrid();
}

std::vector<Stage> stages_of(const Request& request, std::uint32_t rank, const HostGrid& grid,
                             std::vector<std::byte>& scratch) {
  if (grid.empty() || !suits_stages(request.type, request.op)) return {};
  std::size_t bytes = 0;
  for (const ByteSpan part : request.inputs.empty() ? request.outputs : request.inputs) bytes += part.size();
  if (bytes < least_staged_bytes) return {};
  StagePlanner planner(request, rank, grid, scratch);
  if (request.kind == Request::Kind::all_reduce) return planner.all_reduce();
  if (request.kind == Request::Kind::reduce) return planner.reduce();
  return request.kind == Request::Kind::reduce_scatter ? planner.reduce_scatter() : std::vector<Stage>();
}

}  // namespace paceline::communication

#include "train/vote.hpp"

namespace paceline::train {
namespace {

constexpr const char* vote_name = "vote";

}  // namespace

boost::asio::awaitable<Vote> Vote::declare(Worker& worker, bool on_ring) {
  std::vector<TensorSpec> tensors{{vote_name, {1}}};
  auto declaring = worker.dense(vote_name, std::move(tensors), Mean(), on_ring ? allreduce() : bsp());
  co_return Vote(co_await std::move(declaring));
}

void Vote::add_to(Snapshot& snapshot) { snapshot.tables[vote_name].tensors[vote_name] = {{1}, {0}}; }

boost::asio::awaitable<bool> Vote::any(bool says_yes) {
  table_.gradient(0).front() = says_yes ? 1 : 0;
  const StepResult result = co_await table_.push_pull(1);
  co_return !result.incomplete && table_.weights(0).front() > 0;
}

}  // namespace paceline::train

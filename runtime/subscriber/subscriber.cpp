// The public handle. Its coroutines take the role by value, so that it outlives a handle that is dropped early.

#include <boost/asio/post.hpp>

#include "runtime/subscriber/subscriber_role.hpp"

namespace paceline {
namespace {

awaitable<void> reading_rows(std::shared_ptr<SubscriberRole> role, std::span<const RowKey> keys,
                             std::span<std::byte> rows, bool are_integers) {
  co_await role->read_rows(keys, rows, are_integers);
}

awaitable<bool> pulling(std::shared_ptr<SubscriberRole> role) { co_return co_await role->pull(); }

}  // namespace

awaitable<Subscriber> Subscriber::connect(Options options, std::string table) {
  const Environment environment = co_await host_environment(options);
  const std::vector names(1, table);
  co_return co_await SubscriberRole::connect(environment, options, names);
}

// It may run on any thread.
Subscriber::~Subscriber() {
  if (!role_) return;
  auto& loop = role_->loop();
  boost::asio::post(loop, [role = std::move(role_)] { role->drop_out(input_error("this subscriber is closed")); });
}

std::size_t Subscriber::width() const { return role_->spec().rows.value_or(RowShape()).width; }

std::map<std::string, std::vector<std::size_t>> Subscriber::shapes() const {
  std::map<std::string, std::vector<std::size_t>> shapes;
  for (const TensorShape& tensor : role_->spec().tensors) shapes[tensor.name] = tensor.shape;
  return shapes;
}

awaitable<void> Subscriber::read_rows(std::span<const RowKey> keys, std::span<float> rows) const {
  return reading_rows(role_, keys, std::as_writable_bytes(rows), false);
}
awaitable<void> Subscriber::read_rows(std::span<const RowKey> keys, std::span<std::int32_t> rows) const {
  return reading_rows(role_, keys, std::as_writable_bytes(rows), true);
}

awaitable<bool> Subscriber::pull() const { return pulling(role_); }
std::span<const float> Subscriber::weights(const std::string& tensor) const { return role_->weights(tensor); }
std::uint64_t Subscriber::version() const { return role_->version().value; }

std::map<std::uint32_t, std::uint64_t> Subscriber::clocks() const {
  std::map<std::uint32_t, std::uint64_t> clocks;
  for (const auto& [worker, clock] : role_->clocks()) clocks[worker.value] = clock.value;
  return clocks;
}

}  // namespace paceline

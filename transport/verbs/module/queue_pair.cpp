#include "transport/verbs/module/queue_pair.hpp"

#include <algorithm>

namespace paceline::verbs {
namespace {

// No query gives a device's inline limit, and asking for too much fails, so these are tried in turn: a frame with a
// short payload, a bare frame, nothing.
constexpr std::array<std::uint32_t, 3> inline_sizes{400, 80, 0};

ibv_sge piece_of(const Request& request) {
  return {.addr = reinterpret_cast<std::uintptr_t>(request.memory.data()),
          .length = static_cast<std::uint32_t>(request.memory.size()),
          .lkey = request.local_key};
}

}  // namespace

DeviceQueuePair::DeviceQueuePair(std::shared_ptr<Card> card, const Port& port, EventChannel channel, IdHandle id)
    : card_(std::move(card)),
      port_(port),
      channel_(std::move(channel)),
      id_(std::move(id)),
      domain_(card_->domain(id_ ? id_->verbs : nullptr)),
      completion_channel_(created(ibv_create_comp_channel(domain_->get()->context), "create a completion channel")),
      completions_(ibv_create_cq(domain_->get()->context, completion_depth, nullptr, completion_channel_.get(), 0)) {
  if (!completions_) throw pinning_error("create a completion queue", completion_depth * sizeof(ibv_wc));
  make_non_blocking(completion_channel_->fd);
  create_queue_pair();
  card_->watch({.owner = this, .port = port_.number, .queue_pair = get(), .completions = completions_.get()});
}

DeviceQueuePair::~DeviceQueuePair() {
  card_->forget(this);
  if (id_) {
    rdma_disconnect(id());  // Fails harmlessly on an id that never connected.
    rdma_destroy_qp(id());
  } else {
    ibv_destroy_qp(get());
  }
}

void DeviceQueuePair::create_queue_pair() {
  for (const auto inline_bytes : inline_sizes) {
    ibv_qp_init_attr settings{.send_cq = completions_.get(),
                              .recv_cq = completions_.get(),
                              .cap = {.max_send_wr = send_depth,
                                      .max_recv_wr = receive_depth,
                                      .max_send_sge = 1,
                                      .max_recv_sge = 1,
                                      .max_inline_data = inline_bytes},
                              .qp_type = IBV_QPT_RC};
    if (!id_) queue_pair_ = ibv_create_qp(domain_->get(), &settings);
    if (id_ && rdma_create_qp(id(), domain_->get(), &settings) == 0) queue_pair_ = id_->qp;
    if (queue_pair_ != nullptr) {
      max_inline_bytes_ = std::min(inline_bytes, settings.cap.max_inline_data);
      return;
    }
  }
  throw pinning_error("create a queue pair", completion_depth * sizeof(ibv_send_wr));
}

void DeviceQueuePair::post_sends(std::span<const Request> chain) {
  for (std::size_t i = 0; i < chain.size(); ++i) {
    const Request& request = chain[i];
    pieces_[i] = piece_of(request);
    auto& entry = requests_[i];
    entry.wr_id = request.id;
    entry.next = i + 1 < chain.size() ? &requests_[i + 1] : nullptr;
    entry.sg_list = &pieces_[i];
    entry.num_sge = 1;  // Never of length 0, which some cards read as 2 GiB: a send holds at least a frame.
    entry.opcode = request.kind == Request::Kind::write ? IBV_WR_RDMA_WRITE : IBV_WR_SEND;
    entry.send_flags = (request.signalled ? IBV_SEND_SIGNALED : 0) | (request.inlined ? IBV_SEND_INLINE : 0);
    entry.wr.rdma.remote_addr = request.remote_address;
    entry.wr.rdma.rkey = request.remote_key;
  }
  ibv_send_wr* refused = nullptr;
  require_zero(ibv_post_send(get(), requests_.data(), &refused), "post an RDMA request");
}

void DeviceQueuePair::post_receive(const Request& request) {
  ibv_sge piece = piece_of(request);
  ibv_recv_wr entry{.wr_id = request.id, .sg_list = &piece, .num_sge = 1};
  ibv_recv_wr* refused = nullptr;
  require_zero(ibv_post_recv(get(), &entry, &refused), "post an RDMA receive");
}

std::size_t DeviceQueuePair::poll(std::span<Completion> completions) {
  const auto wanted = static_cast<int>(std::min(completions.size(), polled_.size()));
  const int count = ibv_poll_cq(completions_.get(), wanted, polled_.data());
  if (count < 0) throw running_error("the RDMA completion queue is broken");
  for (std::size_t i = 0; i < static_cast<std::size_t>(count); ++i) {
    const ibv_wc& entry = polled_[i];
    completions[i] = {.id = entry.wr_id,
                      .bytes = entry.byte_len,
                      .failure = entry.status == IBV_WC_SUCCESS ? nullptr : ibv_wc_status_str(entry.status)};
  }
  return static_cast<std::size_t>(count);
}

void DeviceQueuePair::arm() { require_zero(ibv_req_notify_cq(completions_.get(), 0), "arm a completion queue"); }

// Destroying the queue would wait for ever on an event that was not acknowledged.
bool DeviceQueuePair::take_events() {
  unsigned count = 0;
  ibv_cq* queue = nullptr;
  void* context = nullptr;
  while (ibv_get_cq_event(completion_channel_.get(), &queue, &context) == 0) ++count;
  if (count > 0) ibv_ack_cq_events(completions_.get(), count);
  return count > 0;
}

}  // namespace paceline::verbs

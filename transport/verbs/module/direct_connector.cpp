#include "transport/verbs/module/direct_connector.hpp"

#include <sys/eventfd.h>

#include <algorithm>
#include <bit>

namespace paceline::verbs {
namespace {

constexpr std::uint8_t hop_limit = 64;

std::uint32_t sequence_number(std::uint64_t nonce) { return static_cast<std::uint32_t>(nonce & 0xffffff); }

void announce(const File* done) { ::eventfd_write(done->get(), 1); }

ibv_ah_attr route_of(const Path& path) {
  ibv_ah_attr route{
      .dlid = path.peer_lid, .sl = path.service_level, .port_num = static_cast<std::uint8_t>(path.port.number)};
  if (!path.port.needs_global_header) return route;
  route.is_global = 1;
  route.grh = {.sgid_index = path.gid_index, .hop_limit = hop_limit, .traffic_class = path.traffic_class.value_or(0)};
  std::ranges::copy(path.peer_gid, std::begin(route.grh.dgid.raw));
  return route;
}

}  // namespace

DirectConnector::DirectConnector(std::shared_ptr<Card> card, Path path, std::uint64_t nonce)
    : path_(std::move(path)),
      nonce_(nonce),
      queue_pair_(std::make_unique<DeviceQueuePair>(std::move(card), path_.port)),
      done_(File::opened(::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC), "make an eventfd")) {
  ibv_qp_attr init{.qp_state = IBV_QPS_INIT,
                   .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
                   .pkey_index = path_.pkey_index,
                   .port_num = static_cast<std::uint8_t>(path_.port.number)};
  require_zero(
      ibv_modify_qp(queue_pair_->get(), &init, IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT),
      "bind a queue pair to the port and its partition");
}

// On RoCE the kernel looks up the peer's MAC address, which blocks for a second if nobody answers. On the loop's
// thread, a role with many such peers would miss the deadlines of all its handshakes.
void DirectConnector::connect(const Greeting& peers) {
  try {
    ready_ = std::async(std::launch::async, [this, peers] {
      const Handle<File, announce> at_the_end(&done_);
      make_ready(peers);
    });
  } catch (const std::system_error& error) {
    throw running_error("cannot start a thread: {}", error.what());
  }
}

std::unique_ptr<QueuePair> DirectConnector::advance() {
  if (eventfd_t count = 0; ::eventfd_read(done_.get(), &count) != 0) return nullptr;
  ready_.get();
  return std::move(queue_pair_);
}

// No reads are allowed. Credits make sure that every send finds a receive, so a retry for one would only hide a bug.
void DirectConnector::make_ready(const Greeting& peers) {
  ibv_qp_attr receiving{.qp_state = IBV_QPS_RTR,
                        .path_mtu = static_cast<ibv_mtu>(std::countr_zero(path_.port.mtu_bytes / 128)),
                        .rq_psn = sequence_number(peers.nonce),
                        .dest_qp_num = peers.number,
                        .ah_attr = route_of(path_)};
  require_zero(ibv_modify_qp(queue_pair_->get(), &receiving,
                             IBV_QP_STATE | IBV_QP_PATH_MTU | IBV_QP_RQ_PSN | IBV_QP_DEST_QPN | IBV_QP_AV |
                                 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
               "find a route to the peer's port");
  ibv_qp_attr sending{.qp_state = IBV_QPS_RTS,
                      .sq_psn = sequence_number(nonce_),
                      .timeout = path_.ack_timeout,
                      .retry_cnt = path_.retry_count,
                      .rnr_retry = 0};
  require_zero(ibv_modify_qp(queue_pair_->get(), &sending,
                             IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                 IBV_QP_MAX_QP_RD_ATOMIC),
               "ready a queue pair to send");
}

}  // namespace paceline::verbs

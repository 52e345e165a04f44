// Preloaded into a process, it counts the calls that reach libibverbs, and at exit prints the work requests on send
// queues and the registrations.

#include <dlfcn.h>

#include <atomic>
#include <cstdio>

#include <rdma/rdma_cma.h>

namespace {

struct Counts {
  ~Counts() { std::fprintf(stderr, "%ld %ld\n", requests.load(), registrations.load()); }

  std::atomic<long> requests = 0;
  std::atomic<long> registrations = 0;
} counts;

decltype(ibv_context_ops::post_send) real_post_send = nullptr;

int counting_post_send(ibv_qp* queue_pair, ibv_send_wr* chain, ibv_send_wr** refused) {
  for (const ibv_send_wr* request = chain; request != nullptr; request = request->next) ++counts.requests;
  return real_post_send(queue_pair, chain, refused);
}

// By the library's name, since the program loads it for a module alone.
template <class Function>
Function* original(const char* library, const char* name) {
  return reinterpret_cast<Function*>(::dlsym(::dlopen(library, RTLD_NOW), name));
}

}  // namespace

// ibv_post_send is inline, and calls through the device's table.
extern "C" int rdma_create_qp(rdma_cm_id* id, ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
  auto& post_send = id->verbs->ops.post_send;
  if (post_send != counting_post_send) real_post_send = post_send;
  post_send = counting_post_send;
  return original<decltype(rdma_create_qp)>("librdmacm.so.1", "rdma_create_qp")(id, pd, qp_init_attr);
}

// Every form of ibv_reg_mr ends here.
extern "C" ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* addr, size_t length, uint64_t iova, unsigned access) {
  ++counts.registrations;
  return original<decltype(ibv_reg_mr_iova2)>("libibverbs.so.1", "ibv_reg_mr_iova2")(pd, addr, length, iova, access);
}

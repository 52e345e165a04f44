// Preloaded into a process, it counts what reaches libibverbs for send queues, and the registrations.
// The counts lie in the file VERBS_COUNTS, so that a test can read them at any time.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>

#include <infiniband/verbs.h>

namespace {

struct Counts {
  std::atomic<std::int64_t> requests;
  std::atomic<std::int64_t> inlined;
  std::atomic<std::int64_t> signalled;
  std::atomic<std::int64_t> doorbells;
  std::atomic<std::int64_t> registrations;
};

Counts& map_counts() noexcept {
  const char* path = std::getenv("VERBS_COUNTS");
  const int file = path != nullptr ? ::open(path, O_RDWR | O_CLOEXEC) : -1;
  void* memory = ::mmap(nullptr, sizeof(Counts), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) std::abort();
  return *static_cast<Counts*>(memory);
}

Counts& counts = map_counts();

decltype(ibv_context_ops::post_send) real_post_send = nullptr;

int counting_post_send(ibv_qp* queue_pair, ibv_send_wr* chain, ibv_send_wr** refused) {
  ++counts.doorbells;
  for (const ibv_send_wr* request = chain; request != nullptr; request = request->next) {
    ++counts.requests;
    if ((request->send_flags & IBV_SEND_INLINE) != 0) ++counts.inlined;
    if ((request->send_flags & IBV_SEND_SIGNALED) != 0) ++counts.signalled;
  }
  return real_post_send(queue_pair, chain, refused);
}

// By the library's name, since the program loads it for a module alone.
template <class Function>
Function* original(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(::dlopen("libibverbs.so.1", RTLD_NOW), name));
}

}  // namespace

// ibv_post_send is inline, and calls through the device's table.
extern "C" ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
  auto& post_send = pd->context->ops.post_send;
  if (post_send != counting_post_send) real_post_send = post_send;
  post_send = counting_post_send;
  return original<decltype(ibv_create_qp)>("ibv_create_qp")(pd, qp_init_attr);
}

// Every form of ibv_reg_mr ends here.
extern "C" ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* addr, size_t length, uint64_t iova, unsigned access) {
  ++counts.registrations;
  return original<decltype(ibv_reg_mr_iova2)>("ibv_reg_mr_iova2")(pd, addr, length, iova, access);
}

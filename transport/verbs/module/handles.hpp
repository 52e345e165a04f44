#pragma once

#include <dlfcn.h>
#include <fcntl.h>

#include <cstdlib>
#include <memory>

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include "base/close_on_fork.hpp"
#include "base/errors.hpp"

namespace paceline::verbs {

template <auto Destroy>
struct Destroyer {
  template <class Object>
  void operator()(Object* object) const {
    Destroy(object);
  }
};

template <class Object, auto Destroy>
using Handle = std::unique_ptr<Object, Destroyer<Destroy>>;

using IdHandle = Handle<rdma_cm_id, rdma_destroy_id>;
/// Shared, since it must outlive both a listener's id and the id that it accepted.
using EventChannel = std::shared_ptr<rdma_event_channel>;

inline void require(bool succeeded, const char* action) {
  if (!succeeded) throw running_error("cannot {}: {}", action, errno_text());
}

/// For the calls that return their error rather than set errno. Providers differ in its sign.
inline void require_zero(int result, const char* action) {
  if (result != 0) throw running_error("cannot {}: {}", action, errno_text(std::abs(result)));
}

/// Null if the host's rdma-core is too old to have it. To link to such a call would keep the module from loading there.
template <class Function>
[[nodiscard]] Function* newer_call(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_DEFAULT, name));
}

template <class Object>
[[nodiscard]] Object* created(Object* object, const char* action) {
  require(object != nullptr, action);
  return object;
}

inline void make_non_blocking(int descriptor) {
  require(::fcntl(descriptor, F_SETFL, ::fcntl(descriptor, F_GETFL) | O_NONBLOCK) == 0, "set up an RDMA channel");
}

[[nodiscard]] inline EventChannel open_event_channel() {
  EventChannel channel(created(rdma_create_event_channel(), "open rdma_cm (is the rdma_ucm kernel module loaded?)"),
                       rdma_destroy_event_channel);
  make_non_blocking(channel->fd);
  close_on_fork(channel->fd);  // Its connections and ports last for as long as it is open.
  return channel;
}

[[nodiscard]] inline IdHandle create_id(const EventChannel& channel) {
  rdma_cm_id* id = nullptr;
  require(rdma_create_id(channel.get(), &id, nullptr, RDMA_PS_TCP) == 0, "create an rdma_cm id");
  return IdHandle(id);
}

}  // namespace paceline::verbs

// _core.Communicator and _core.Request, on which the torch.distributed backend stands.

#include "runtime/communicator/communicator.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/post.hpp>

#include "python/core/bindings.hpp"
#include "python/core/conversions.hpp"
#include "python/core/host.hpp"
#include "runtime/communicator/progress_engine.hpp"

namespace paceline::python {
namespace {

namespace nb = nanobind;

using communication::ByteSpan;
using communication::Communicator;
using communication::ProgressEngine;
using communication::Request;
using Region = std::pair<std::uintptr_t, std::size_t>;  // An address and a size.

constexpr std::chrono::duration<double> interrupt_interval{0.05};
constexpr std::chrono::hours without_limit{24 * 365};

// All of a process's communicators share one, so that a wait in any of them moves them all. Call it with the GIL.
std::shared_ptr<ProgressEngine> shared_engine() {
  static std::weak_ptr<ProgressEngine> engine;
  static pid_t owner = 0;
  auto result = std::exchange(owner, ::getpid()) == ::getpid() ? engine.lock() : nullptr;
  if (!result) engine = result = of_this_process<ProgressEngine>();
  return result;
}

struct TrackedRequest : Request {
  ProgressEngine::Flag is_done = false;
};

class CommunicatorHandle {
 public:
  CommunicatorHandle(nb::handle role, std::vector<std::uint32_t> global_ranks)
      : size_(static_cast<std::uint32_t>(global_ranks.size())) {
    Options options = options_of(role);
    rank_ = options.rank;
    options.log = [log = log_](Severity /*severity*/, std::string_view line) {
      const std::scoped_lock lock(log->mutex);
      if (log->is_read) log->lines.emplace_back(line);
    };
    run(open(std::move(options), std::move(global_ranks)));
  }
  CommunicatorHandle(const CommunicatorHandle&) = delete;
  CommunicatorHandle& operator=(const CommunicatorHandle&) = delete;
  ~CommunicatorHandle() {
    if (!communicator_) return;
    boost::asio::post(engine_->context(), [communicator = std::move(communicator_)] {
      communicator->drop_out(running_error("its group was dropped"));
    });
  }

  [[nodiscard]] std::string address() const { return communicator_->address(); }

  void dial(const std::vector<std::string>& notices, const std::vector<std::string>& hosts) {
    on_loop([&] { communicator_->set_hosts(hosts); });
    std::vector<std::vector<std::string>> addresses;
    addresses.reserve(rank_);
    for (std::uint32_t rank = 0; rank < rank_; ++rank) addresses.push_back(candidates_in(notices.at(rank)));
    run(communicator_->dial_lower_ranks(std::move(addresses)));
  }

  std::vector<std::string> accept() {
    run(communicator_->await_higher_ranks());
    const std::scoped_lock lock(log_->mutex);
    log_->is_read = false;
    return std::move(log_->lines);
  }

  void close() {
    if (::getpid() == process_) run(communicator_->close());
  }

  void abort(const std::string& cause) {
    on_loop([this, &cause] { communicator_->abort(Error(cause)); });
  }

  void submit(const std::shared_ptr<TrackedRequest>& request) {
    require_own_process();
    validate(*request, rank_, size_);
    request->on_done = [engine = engine_.get()](Request& done) {
      engine->finish(static_cast<TrackedRequest&>(done).is_done);  // NOLINT(*-static-cast-downcast)
    };
    engine_->begin([communicator = communicator_, request] { communicator->submit(request); });
  }

  bool poll(const TrackedRequest& request) {
    require_own_process();
    if (!request.is_done) {
      const nb::gil_scoped_release others_run;
      engine_->poll();
    }
    return request.is_done;
  }

  // An interrupt fails the group, since the other ranks are in the middle of the call.
  bool wait(const TrackedRequest& request, double seconds) {
    require_own_process();
    Interrupts interrupts;
    for (std::chrono::duration<double> left(seconds); !request.is_done; left -= interrupt_interval) {
      if (left.count() <= 0) return false;
      if (wait_without_gil(request.is_done, std::min(left, interrupt_interval))) break;
      try {
        interrupts.check();
      } catch (const nb::python_error&) {
        abort(fmt::format("{} was interrupted in {}", communicator_->name(), request.call));
        wait_without_gil(request.is_done, without_limit);
        throw;
      }
    }
    return true;
  }

  void finish(const TrackedRequest& request, double seconds, bool fails_group) {
    if (!wait(request, seconds)) {
      on_loop([&] {
        if (request.is_done) return;
        if (!fails_group) throw communicator_->timeout_error(request, seconds);
        communicator_->abort(communicator_->timeout_error(request, seconds));
      });
      wait_without_gil(request.is_done, without_limit);
    }
    if (request.error) throw Error(*request.error);
  }

 private:
  struct Log {
    std::mutex mutex;
    std::vector<std::string> lines;
    bool is_read = true;
  };

  void require_own_process() const {
    if (::getpid() != process_) throw input_error("a forked process cannot use its parent's process group");
  }

  awaitable<void> open(Options options, std::vector<std::uint32_t> global_ranks) {
    Environment environment = co_await host_environment(options);
    communicator_ = co_await Communicator::open(std::move(environment), std::move(options), std::move(global_ranks));
  }

  bool wait_without_gil(const ProgressEngine::Flag& is_done, std::chrono::duration<double> limit) {
    const nb::gil_scoped_release others_run;
    return engine_->wait(is_done, std::chrono::duration_cast<Duration>(limit));
  }

  // `work` must have a deadline of its own.
  void run(awaitable<void> work) {
    ProgressEngine::Flag is_done = false;
    std::exception_ptr failure;
    engine_->begin([&] {
      boost::asio::co_spawn(engine_->context(), std::move(work), [&](const std::exception_ptr& thrown) {
        failure = thrown;
        engine_->finish(is_done);
      });
    });
    wait_without_gil(is_done, without_limit);
    if (failure) std::rethrow_exception(failure);
  }

  void on_loop(std::function<void()> work) { run(detail::call(std::move(work))); }

  pid_t process_ = ::getpid();
  std::shared_ptr<ProgressEngine> engine_ = shared_engine();
  std::shared_ptr<Log> log_ = std::make_shared<Log>();
  std::shared_ptr<Communicator> communicator_;
  std::uint32_t rank_ = 0;
  std::uint32_t size_;
};

std::vector<ByteSpan> spans_of(const std::vector<Region>& regions) {
  std::vector<ByteSpan> spans;
  spans.reserve(regions.size());
  for (const auto& [address, bytes] : regions) {
    spans.emplace_back(reinterpret_cast<std::byte*>(address), bytes);  // NOLINT(performance-no-int-to-ptr)
  }
  return spans;
}

// The request's own last reference may end on the loop, which has no GIL.
struct RequestHandle {
  std::shared_ptr<TrackedRequest> request;
};

}  // namespace

void bind_communicator(nb::module_& module) {
  using kernels::DataType;
  using kernels::ReduceOp;
  using Kind = Request::Kind;
  nb::enum_<Kind>(module, "RequestKind")
      .value("EXCHANGE", Kind::exchange)
      .value("BROADCAST", Kind::broadcast)
      .value("ALL_REDUCE", Kind::all_reduce)
      .value("REDUCE", Kind::reduce)
      .value("REDUCE_SCATTER", Kind::reduce_scatter)
      .value("SEND", Kind::send)
      .value("RECEIVE", Kind::receive);
  module.attr("data_types") =
      std::vector<std::string>{"float32", "float64", "float16", "bfloat16", "int8",   "int16", "int32",
                               "int64",   "uint8",   "uint16",  "uint32",   "uint64", "bool"};
  module.attr("reduce_ops") = std::vector<std::string>{"SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"};
  module.attr("any_rank") = Request::any_rank;

  nb::class_<Request>(module, "Call")
      .def("__init__", [](Request* call, Kind kind, std::string text, std::uint64_t signature, std::uint32_t root,
                          std::int64_t tag, std::uint8_t type, std::uint8_t op) {
        new (call) Request{kind, std::move(text), signature, {}, {}, root, tag, DataType{type}, ReduceOp{op}};
      });

  nb::class_<RequestHandle>(module, "Request")
      .def_prop_ro("is_done", [](const RequestHandle& handle) { return handle.request->is_done.load(); })
      .def_prop_ro("source", [](const RequestHandle& handle) { return handle.request->root; });

  using Handle = CommunicatorHandle;
  nb::class_<Handle>(module, "Communicator")
      .def_static("open",
                  [](nb::handle role, std::vector<std::uint32_t> global_ranks) {
                    return of_this_process<Handle>(role, std::move(global_ranks));
                  })
      .def_prop_ro("address", &Handle::address)
      .def("dial", &Handle::dial)
      .def("accept", &Handle::accept)
      .def("close", &Handle::close)
      .def("abort", &Handle::abort)
      .def("submit",
           [](Handle& handle, const Request& call, const std::vector<Region>& inputs,
              const std::vector<Region>& outputs) {
             auto request = std::make_shared<TrackedRequest>();
             static_cast<Request&>(*request) = call;
             request->inputs = spans_of(inputs);
             request->outputs = spans_of(outputs);
             handle.submit(request);
             return RequestHandle{std::move(request)};
           })
      .def("poll", [](Handle& handle, const RequestHandle& one) { return handle.poll(*one.request); })
      .def("wait",
           [](Handle& handle, const RequestHandle& one, double seconds) { return handle.wait(*one.request, seconds); })
      .def("finish", [](Handle& handle, const RequestHandle& one, double seconds, bool fails_group) {
        handle.finish(*one.request, seconds, fails_group);
      });
}

}  // namespace paceline::python

// paceline._core, whose calls python/paceline/_core.pyi describes.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/core/bindings.hpp"
#include "python/core/conversions.hpp"
#include "python/core/host.hpp"
#include "python/core/rows.hpp"
#include "report/report.hpp"
#include "runtime/control/launch.hpp"
#include "runtime/control/router.hpp"
#include "runtime/control/status_client.hpp"
#include "runtime/wire/advertising.hpp"
#include "transport/interfaces.hpp"

namespace paceline::python {
namespace {

namespace nb = nanobind;

awaitable<std::string> find_route(boost::asio::io_context& loop, Options options) {
  const RendezvousEntry call{options.rank, options.workers};
  co_await rendezvous_of_tasks(loop, options, call);
  co_return options.coordinator;
}

void translate(const std::exception_ptr& failure, void* /*nothing*/) {
  try {
    std::rethrow_exception(failure);
  } catch (const Error& error) {
    const char* name = error.kind() == Error::Kind::input ? "InputError" : "Error";
    if (dynamic_cast<const PeerLost*>(&error) != nullptr) name = "PeerLostError";
    const auto kind = nb::module_::import_("paceline._errors").attr(name);
    PyErr_SetObject(kind.ptr(), nb::bytes(error.what()).attr("decode")("utf-8", "replace").ptr());
  }
}

void bind_host(nb::module_& module) {
  nb::class_<Host>(module, "Host")
      .def(nb::init<>())
      .def("start_coordinator", [](Host& host, nb::handle role) { return host.start_coordinator(options_of(role)); })
      .def("new_coordinator", &Host::new_coordinator)
      .def("start_shard", [](Host& host, nb::handle role) { host.start_shard(options_of(role)); })
      .def("post_notice", [](Host& host, const std::string& listening,
                             nb::handle role) { host.notice.emplace(Address::parse(listening), options_of(role)); })
      .def("find_coordinator",
           [](Host& host, nb::handle role, const std::string& notice) {
             return host.wait([&, options = host.heard(options_of(role))] {
               return find_coordinator(host.context(), options, notice, "give every rank an address or an interface");
             });
           })
      .def("find_route",
           [](Host& host, nb::handle role) {
             auto route =
                 host.wait([&, options = host.heard(options_of(role))] { return find_route(host.context(), options); });
             host.notice.reset();
             return route;
           })
      .def("status",
           [](Host& host, nb::handle role) {
             const Status status = host.wait([options = options_of(role)] { return ask_status(options); });
             const auto is_worker = [](const std::string& name) { return name.starts_with("worker"); };
             const auto workers = std::ranges::count(status.processes, RoleKind::worker, &Status::Process::kind) +
                                  std::ranges::count_if(status.absent, is_worker);
             return std::tuple(status.job, status.absent.empty(), workers);
           })
      .def("status_table",
           [](Host& host, const std::string& place) { return host.wait([&] { return status_table(place); }); })
      .def("progress",
           [](Host& host, nb::handle role) {
             const Status status = host.wait([options = options_of(role)] { return ask_status(options); });
             std::vector<std::tuple<std::uint32_t, int, double, std::uint64_t>> reports;
             for (const auto& process : status.processes) {
               if (process.kind != RoleKind::worker || process.has_left) continue;
               const ProgressReport& report = process.progress;
               reports.emplace_back(process.rank, static_cast<int>(report.activity), report.seconds,
                                    report.clock.value);
             }
             return reports;
           })
      .def(
          "ask_to_stop",
          [](Host& host, nb::handle role) { host.wait([options = options_of(role)] { return ask_to_stop(options); }); })
      .def("join", &join_job)
      .def("servers_end_within", &Host::servers_end_within)
      .def("wait_for_servers", &Host::wait_for_servers)
      .def("wait_for_servers_at_exit", &Host::wait_for_servers_at_exit)
      .def("halt", [](Host& host, const std::string& cause, bool is_input_error) {
        host.halt(Error(cause, is_input_error ? Error::Kind::input : Error::Kind::running));
      });
}

void bind_functions(nb::module_& module) {
  using OthersRun = nb::call_guard<nb::gil_scoped_release>;
  module.def(
      "make_report",
      [](const std::vector<std::string>& runs, const std::string& page, bool traces) {
        std::vector<std::string> lines;
        make_report({{runs.begin(), runs.end()}, page, traces},
                    [&](const std::string& line) { lines.push_back(line); });
        return lines;
      },
      OthersRun());
  module.attr("transports") = std::vector<std::string>(transport_names().begin(), transport_names().end());
  module.def("check_role", [](nb::handle role) { (void)options_of(role); });
  module.def("check_plan", [](nb::handle plan) { (void)plan_of(plan); });
  module.def("adam_push_scale", &adam_push_scale);
  module.def("network_identity", &network_identity);
  module.def("notice_text", [](const std::string& listening, nb::handle role) {
    return notice_text(Address::parse(listening), options_of(role));
  });
  module.def("address_beside", [](const std::string& listening, nb::handle role) {
    return Advertising(options_of(role)).beside(listening);
  });
  module.def("address_on", [](const std::string& interface) { return own_addresses(interface).front(); });
  module.def("split_address", [](const std::string& text) {
    const Address address = Address::parse(text);
    return std::pair(address.host, address.port);
  });
  module.def("listening_address", [](const std::string& wanted, bool on_one_host) {
    if (wanted.empty()) return on_one_host ? "127.0.0.1" : every_address();
    return reachable_form(Address::parse(wanted), on_one_host);
  });
  module.def("detect_launch", []() -> std::optional<std::tuple<std::uint32_t, std::uint32_t, std::string, bool>> {
    const auto launch = detect_launch();
    if (!launch) return std::nullopt;
    return std::tuple(launch->task, launch->tasks, launch->key, launch->on_one_host);
  });
}

}  // namespace
}  // namespace paceline::python

NB_MODULE(_core, module) {             // NOLINT(performance-unnecessary-value-param)
  nanobind::set_leak_warnings(false);  // A model's parameters may hold their table to the very end.
  nanobind::register_exception_translator(paceline::python::translate);
  paceline::python::bind_host(module);
  paceline::python::bind_tables(module);
  paceline::python::bind_rows(module);
  paceline::python::bind_subscriber(module);
  paceline::python::bind_functions(module);
  paceline::python::bind_clusters(module);
  paceline::python::bind_dealing(module);
  paceline::python::bind_communicator(module);
}

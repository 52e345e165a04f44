// What Kubernetes, Spark and the batch service need.

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include "python/core/bindings.hpp"
#include "python/core/conversions.hpp"
#include "python/core/host.hpp"
#include "runtime/control/pod.hpp"
#include "transport/credentials.hpp"
#include "transport/key_exchange.hpp"

namespace paceline::python {

namespace nb = nanobind;

void bind_clusters(nb::module_& module) {
  module.def("detect_pods", []() -> std::optional<std::tuple<std::uint32_t, std::uint32_t, std::string>> {
    const auto launch = detect_pods();
    if (!launch) return std::nullopt;
    return std::tuple(launch->task, launch->tasks, launch->key);
  });
  nb::class_<Pod>(module, "Pod")
      .def_static(
          "open", [] { return &Pod::open(detect_pods().value_or(Launch()), {}); }, nb::rv_policy::reference)
      .def("announce",
           [](Pod& pod, Host& host, nb::handle role) {
             Options options = options_of(role);
             pod.announce(options);
             host.on_new_coordinator = options.on_new_coordinator;
           })
      .def("find_job",
           [](Pod& pod, Host& host, nb::handle role) {
             const auto found =
                 host.wait([&, options = host.heard(options_of(role))] { return pod.find_job(options); });
             return std::pair(found.value_or(Pod::Found()).coordinator, found && found->has_started);
           })
      .def("can_hand_over", [](Pod& pod, Host& host, nb::handle role) {
        return host.wait([&, options = options_of(role)] { return pod.can_hand_over(options); });
      });

  module.def(
      "batch_credentials",
      [](const std::optional<std::string>& text) {
        const Secret secret = text ? Secret::of_user(*text) : Secret::of_user();
        return std::pair(root_certificate(secret), authorization(secret));
      },
      nb::arg().none());
  module.attr("certified_name") = certified_name;

  nb::class_<KeyExchange>(module, "KeyExchange")
      .def(nb::init<>())
      .def("public_key", &KeyExchange::public_key)
      .def("shared_key", &KeyExchange::shared_key);
}

}  // namespace paceline::python

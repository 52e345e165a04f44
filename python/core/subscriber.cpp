#include <nanobind/stl/map.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "python/core/bindings.hpp"
#include "python/core/conversions.hpp"
#include "python/core/rows.hpp"
#include "runtime/subscriber/subscriber_role.hpp"

namespace paceline::python {
namespace {

namespace nb = nanobind;

struct SubscriberHandle {
  [[nodiscard]] SubscriberRole& role() const { return *SubscriberRole::of(*subscriber); }
  [[nodiscard]] bool holds_integers() const { return role().spec().rows.value_or(RowShape()).holds_integers; }

  std::shared_ptr<Host> host;
  std::shared_ptr<Subscriber> subscriber;
};

awaitable<Subscriber> connect_subscriber(Options options, std::vector<std::string> names) {
  const Environment environment = co_await host_environment(options);
  co_return co_await SubscriberRole::connect(environment, options, names);
}

}  // namespace

void bind_subscriber(nb::module_& module) {
  using Self = const SubscriberHandle&;
  module.def(
      "subscribe", [](const std::shared_ptr<Host>& host, nb::handle role, const std::vector<std::string>& names) {
        Subscriber subscriber =
            host->wait([&, options = host->heard(options_of(role))] { return connect_subscriber(options, names); });
        return SubscriberHandle{host, of_this_process<Subscriber>(std::move(subscriber))};
      });
  nb::class_<SubscriberHandle>(module, "Subscriber")
      .def_prop_ro("width", [](Self self) { return self.subscriber->width(); })
      .def_prop_ro("holds_integers", &SubscriberHandle::holds_integers)
      .def_prop_ro("shapes", [](Self self) { return self.subscriber->shapes(); })
      .def_prop_ro("version", [](Self self) { return self.subscriber->version(); })
      .def_prop_ro("clocks", [](Self self) { return self.subscriber->clocks(); })
      .def(
          "read",
          [](Self self, const Flat<const RowKey>& keys, const Flat<std::uint8_t>& rows) {
            self.host->wait([&, integers = self.holds_integers()] {
              return self.role().read_rows(span_of(keys), std::as_writable_bytes(span_of(rows)), integers);
            });
          },
          nb::arg(), nb::arg().noconvert())
      .def("pull", [](Self self) { return self.host->wait([&] { return self.subscriber->pull(); }); })
      .def("weights", [](Self self, const std::string& tensor) {
        const auto weights = self.subscriber->weights(tensor);
        return array_of(std::vector(weights.begin(), weights.end()));
      });
}

}  // namespace paceline::python

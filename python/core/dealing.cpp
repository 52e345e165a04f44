#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "data/sampler.hpp"
#include "data/strata.hpp"
#include "python/core/bindings.hpp"

namespace paceline::python {
namespace {

namespace nb = nanobind;

using Labels = nb::ndarray<const std::uint32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Features = nb::ndarray<nb::ro, nb::ndim<3>, nb::c_contig, nb::device::cpu>;  // Samples, pixels, channels.

class Dealer {
 public:
  Dealer(const Labels& labels, std::optional<Features> features, std::string_view sharding, std::size_t clusters,
         std::uint64_t seed)
      : features_(std::move(features)), seed_(seed) {
    const nb::gil_scoped_release unlocked;
    samples_ = {{}, data::every_sample(labels.size()), {labels.data(), labels.data() + labels.size()}};
    if (features_) {
      samples_.values = {{std::shared_ptr<void>(), features_->data()},
                         {features_->shape(1), 1, features_->shape(2)},
                         features_->dtype() == nb::dtype<float>()};
      normalisation_ = data::measure(samples_);
    }
    strata_ = data::find_strata(sharding, samples_, normalisation_, clusters, seed);
  }

  std::vector<std::size_t> deal(std::size_t workers) {
    parts_ = data::deal(strata_, workers, seed_);
    std::vector<std::size_t> sizes(workers);
    std::ranges::transform(parts_, sizes.begin(), &data::Part::size);
    return sizes;
  }

  [[nodiscard]] std::unique_ptr<data::Sampler> sampler(std::string_view batching, std::uint32_t rank,
                                                       std::uint64_t drawn) const {
    return data::sampler_called(batching, samples_, normalisation_, strata_.of, parts_.at(rank), {seed_, rank, drawn});
  }

 private:
  std::optional<Features> features_;
  std::uint64_t seed_;
  data::Samples samples_;
  data::Normalisation normalisation_;
  data::Strata strata_;
  std::vector<data::Part> parts_;
};

}  // namespace

void bind_dealing(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<data::Sampler>(module, "Draws")
      .def("next",
           [](data::Sampler& sampler, std::size_t count) {
             auto draw = sampler.next(count);
             return std::pair(std::move(draw.samples), std::move(draw.weights));
           })
      .def("note", [](data::Sampler& sampler, const data::Part& samples, const std::vector<float>& losses) {
        sampler.note(samples, losses);
      });
  nb::class_<Dealer>(module, "Dealer")
      .def(nb::init<const Labels&, std::optional<Features>, std::string_view, std::size_t, std::uint64_t>(), nb::arg(),
           nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def("deal", &Dealer::deal, unlocked)
      .def("draws", &Dealer::sampler, unlocked);
  const auto listed = [](std::span<const std::string_view> names) { return std::vector(names.begin(), names.end()); };
  module.attr("shardings") = nb::cast(listed(data::sharding_names()));
  module.attr("batchings") = nb::cast(listed(data::batching_names()));
  module.def("reads_values", &data::reads_values);
}

}  // namespace paceline::python

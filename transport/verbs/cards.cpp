#include "transport/verbs/cards.hpp"

#include "base/errors.hpp"
#include "base/module.hpp"

namespace paceline::verbs {
namespace {

// A survey reads hundreds of files, and a role opens many links at once; but ports come and go.
constexpr std::chrono::seconds survey_lifetime{2};

}  // namespace

std::unique_ptr<Provider> load_provider(const RdmaSettings& settings) {
  if constexpr (PACELINE_VERBS == 0) throw input_error("this build has no RDMA; configure it with -DPACELINE_VERBS=ON");
  void* entry = nullptr;
  try {
    entry = load_module("verbs", provider_entry);
  } catch (const Error& error) {
    throw input_error("{}; RDMA needs it, and the packages libibverbs1 and librdmacm1", error.what());
  }
  return std::unique_ptr<Provider>(reinterpret_cast<ProviderFactory*>(entry)(settings.relaxed_ordering.value_or(true)));
}

Cards::Cards(std::unique_ptr<Provider> provider, RdmaSettings settings, std::uint32_t rank,
             std::function<Machine()> machine)
    : provider_(std::move(provider)), settings_(std::move(settings)), turn_(rank), machine_(std::move(machine)) {}

const std::vector<Endpoint>& Cards::endpoints() {
  if (endpoints_.empty() || std::chrono::steady_clock::now() - surveyed_at_ > survey_lifetime) {
    endpoints_ = usable(survey(*provider_, settings_, machine_()));
    surveyed_at_ = std::chrono::steady_clock::now();
  }
  return endpoints_;
}

}  // namespace paceline::verbs

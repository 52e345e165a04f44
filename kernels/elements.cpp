#include "kernels/elements.hpp"

namespace paceline::kernels {

void run_on_host(std::size_t count, const Kernel& kernel) {
  // By value, so that the compiler knows that no store changes it.
  std::visit(
      [count](const auto element) {
        for (std::size_t at = 0; at < count; ++at) element(at);
      },
      kernel);
}

}  // namespace paceline::kernels

#include "kernels/elements.hpp"

namespace paceline::kernels {

void run_on_host(std::size_t count, const Kernel& kernel) {
  // By value, so that the compiler knows that no store changes it.
  std::visit(
      [count](const auto element) {
        if constexpr (requires { element.period; }) {  // With no division, this becomes vector code.
          for (std::size_t first = 0; first < count; first += element.period) {
            for (std::size_t at = 0; at < element.period; ++at) element(first + at, at);
          }
        } else {
          for (std::size_t at = 0; at < count; ++at) element(at);
        }
      },
      kernel);
}

}  // namespace paceline::kernels

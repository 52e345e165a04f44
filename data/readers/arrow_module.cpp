#include "data/readers/arrow_module.hpp"

#include "base/errors.hpp"
#include "base/module.hpp"

namespace paceline::data {

const ArrowModule& arrow_module(std::string_view purpose) try {
  static const auto entry = reinterpret_cast<const ArrowModule* (*)()>(load_module("arrow", "paceline_arrow"));
  return *entry();
} catch (const Error& error) {
  throw input_error("{} needs Arrow, but {}; run `make build` in Paceline's source, which fetches it", purpose,
                    error.what());
}

}  // namespace paceline::data

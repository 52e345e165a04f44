#pragma once

#include "data/samples.hpp"

namespace paceline::data {

template <class Value>
Samples samples_of(std::vector<Value> values, Shape shape, std::vector<std::uint32_t> labels = {}) {
  const auto kept = std::make_shared<std::vector<Value>>(std::move(values));
  return {{{kept, kept->data()}, shape, std::is_same_v<Value, float>},
          every_sample(kept->size() / shape.count()),
          std::move(labels)};
}

}  // namespace paceline::data

#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

namespace paceline::data {

/// Numbers texts as they come, and in the end by their order, so that the order of a file's rows is no matter.
class Names {
 public:
  std::uint32_t number(const std::string& name) {
    return numbers_.try_emplace(name, static_cast<std::uint32_t>(numbers_.size())).first->second;
  }
  [[nodiscard]] std::size_t size() const { return numbers_.size(); }

  struct Sorted {
    std::vector<std::string> names;     ///< Numbers by their size, and then other texts by their bytes.
    std::vector<std::uint32_t> places;  ///< By what number() gave.
  };
  [[nodiscard]] Sorted sorted() const;

 private:
  std::unordered_map<std::string, std::uint32_t> numbers_;
};

}  // namespace paceline::data

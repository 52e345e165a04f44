#pragma once

#include <filesystem>

#include "runtime/role.hpp"

/// A launcher tells its tasks neither the host of task 0 nor a port, so task 0 leaves them in a file, in the user's
/// private folder.
namespace paceline::app {

/// The file, for as long as this lives.
class Notice {
 public:
  /// Throws Error.
  Notice(const std::string& key, const Address& listening);
  Notice(const Notice&) = delete;
  Notice& operator=(const Notice&) = delete;
  ~Notice();

 private:
  std::filesystem::path file_;
};

/// Waits for the notice whose key is `options.job`, and returns an address in it at which the coordinator answers.
awaitable<std::string> find_coordinator(boost::asio::io_context& loop, Options options);

}  // namespace paceline::app

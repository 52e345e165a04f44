#pragma once

#include <filesystem>

#include "runtime/wire/role.hpp"

/// A launcher tells its tasks neither the host of task 0 nor a port, so task 0 leaves them in a file, in the user's
/// private folder.
namespace paceline {

/// Where task 0 is to listen, if the others are told `address`. Many hosts resolve their own name to loopback.
[[nodiscard]] std::string reachable_form(Address address, bool on_one_host);

/// What a notice says, for tasks that can pass it on themselves.
[[nodiscard]] std::string notice_text(const Address& listening, const Options& options);

/// The addresses in a notice that may lead to its writer from this host.
[[nodiscard]] std::vector<std::string> candidates_in(const std::string& notice);

/// The file, for as long as this lives.
class Notice {
 public:
  /// Under the name of the job. Throws Error.
  Notice(const Address& listening, const Options& options);
  Notice(const Notice&) = delete;
  Notice& operator=(const Notice&) = delete;
  ~Notice();

 private:
  std::filesystem::path file_;
};

/// Returns an address in the notice at which the coordinator answers, or else one at which it refuses this task.
/// Without its `text`, it waits for the one whose key is `options.job`. `remedy` says what to set if that fails.
awaitable<std::string> find_coordinator(boost::asio::io_context& loop, Options options, std::string text,
                                        std::string remedy);

/// join_rendezvous(), for a launcher's tasks. It throws any task's error, and leaves in `options.coordinator` an
/// address that other hosts can dial too. A task that the coordinator refuses, as for its secret, throws at once and
/// leaves the cause in the private folder, where no stranger can. If task 0 sees it there, the others throw it too.
awaitable<RendezvousResult> rendezvous_of_tasks(boost::asio::io_context& loop, Options& options, RendezvousEntry call);

}  // namespace paceline

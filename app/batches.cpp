#include <unistd.h>

#include <csignal>

#include "app/cluster/rendezvous.hpp"
#include "app/commands.hpp"
#include "app/console.hpp"
#include "base/files.hpp"
#include "data/readers/arrow_module.hpp"
#include "train/job/job_file.hpp"
#include "train/problem.hpp"
#include "transport/credentials.hpp"

namespace paceline::app {

int batches_command(const BatchesArguments& arguments) {
  if (arguments.job_file.empty()) throw input_error("JOB is empty; give the path of a job file");
  const train::Job job = train::load_job(arguments.job_file, arguments.overrides);
  if (data::is_service(job.data.path))
    throw input_error("data.path is {}, but the service reads files; give it --set data.path=...", job.data.path);
  const data::ArrowModule& arrow = data::arrow_module("the batch service");
  try_to_listen(arguments.listen);  // Before the data is read, which may take long.
  if (!arguments.certificate.empty()) {
    require_replaceable(arguments.certificate, "-----BEGIN CERTIFICATE-----");
    replace_file(arguments.certificate, [](std::ostream& file) { file << root_certificate(Secret::of_user()); });
  }
  // It has nothing to save. Without a handler, a container's first process would ignore these.
  for (const int number : {SIGINT, SIGTERM}) std::signal(number, [](int own) { std::_Exit(status_signal_base + own); });

  Console console;
  const data::ServiceSettings settings{arguments.listen,
                                       train::data_settings(job),
                                       static_cast<std::size_t>(job.train.batch),
                                       job.data.batches,
                                       {static_cast<std::size_t>(job.data.crop), job.data.flip},
                                       [&](const data::Dataset& dataset) { return train::make_split(job, dataset); }};
  Address address = Address::parse(arguments.listen);
  address.port = static_cast<std::uint16_t>(arrow.serve(settings, console.log()));
  console.line(fmt::format("the batch service listens on grpc://{}", address.text()));
  while (true) ::pause();
}

}  // namespace paceline::app

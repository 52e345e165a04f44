#include "train/training.hpp"

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/thread_pool.hpp>
#include <fmt/format.h>
#include <paceline/run_on.hpp>

#include "models/device_choice.hpp"
#include "train/training_loop.hpp"

namespace paceline::train {

awaitable<void> run_training_worker(Job job, Options options, RunFolder folder, Observer& observer,
                                    Requests& requests) {
  // The links are made before a GPU is claimed.
  if (job.model.device != "cpu" && !is_workload(job.model.name) && options.rank != Options::next_rank) {
    boost::asio::thread_pool thread(1);
    co_await run_on(thread, [&] { options.rdma.near = models::first_choice_of_gpu(options.rank); });
  }
  Worker worker = co_await Worker::join(options);
  boost::asio::co_spawn(co_await boost::asio::this_coro::executor, worker.ended(),
                        [&observer](const std::exception_ptr& failure) {
                          if (failure) observer.on_failure(failure);
                        });
  const auto make = is_workload(job.model.name) ? workload_training : network_training;
  const auto training = make({std::move(job), worker, options.log, std::move(folder), observer, requests});
  std::exception_ptr failure;
  try {
    co_await training->run();
  } catch (const std::bad_alloc&) {
    worker.abort(fmt::format("worker {} ran out of memory; lower train.batch or cluster.workers", worker.rank()));
  } catch (const Error& error) {
    failure = std::current_exception();
    worker.abort(error.what(), error.kind());
  } catch (const std::exception& error) {
    failure = std::current_exception();
    worker.abort(error.what());
  }
  try {
    co_await worker.leave();
    co_return;
  } catch (const Error&) {
    if (!failure) failure = std::current_exception();
  }
  std::rethrow_exception(failure);
}

}  // namespace paceline::train

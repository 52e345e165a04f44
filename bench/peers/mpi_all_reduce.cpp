// Open MPI's all-reduce between two ranks, from one buffer into another, as ours is.
// `mpi_all_reduce BYTES ROUNDS` prints the median and the 99th percentile, in microseconds.

#define OMPI_SKIP_MPICXX
#include <mpi.h>

#include <algorithm>
#include <cstdio>
#include <string>
#include <vector>

int main(int count, char** words) {
  MPI_Init(&count, &words);
  if (count != 3) MPI_Abort(MPI_COMM_WORLD, 2);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const std::vector<float> mine(std::stoul(words[1]) / sizeof(float), static_cast<float>(rank + 1));
  std::vector<float> sum(mine.size());
  std::vector<double> times(1 + std::stoul(words[2]));
  for (double& time : times) {
    const double start = MPI_Wtime();
    MPI_Allreduce(mine.data(), sum.data(), static_cast<int>(sum.size()), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    time = 1e6 * (MPI_Wtime() - start);
  }
  if (sum.back() != 3) MPI_Abort(MPI_COMM_WORLD, 1);
  times.erase(times.begin());  // It has connected, and touched every page.
  std::ranges::sort(times);
  if (rank == 0) std::printf("%.3f %.3f\n", times[times.size() / 2], times[times.size() * 99 / 100]);
  MPI_Finalize();
}

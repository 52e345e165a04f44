// Open MPI's all-reduce between two ranks, from one buffer into another, as ours is.
// Prints "all_reduce/<its argument>/<bytes> <median microseconds>" lines.

#define OMPI_SKIP_MPICXX
#include <mpi.h>

#include <algorithm>
#include <cstdio>
#include <vector>

int main(int count, char** words) {
  MPI_Init(&count, &words);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  for (const auto& [bytes, rounds] :
       {std::pair{256, 5000}, {64 << 10, 2000}, {1 << 20, 400}, {16 << 20, 40}, {100 << 20, 15}}) {
    const std::vector<float> mine(bytes / sizeof(float), static_cast<float>(rank + 1));
    std::vector<float> sum(mine.size());
    std::vector<double> times(rounds);
    for (double& time : times) {
      const double start = MPI_Wtime();
      MPI_Allreduce(mine.data(), sum.data(), static_cast<int>(sum.size()), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      time = MPI_Wtime() - start;
    }
    if (sum.back() != 3 || count != 2) MPI_Abort(MPI_COMM_WORLD, 1);
    std::ranges::sort(times);
    if (rank == 0) std::printf("all_reduce/%s/%d %.3f\n", words[1], bytes, 1e6 * times[times.size() / 2]);
  }
  MPI_Finalize();
}

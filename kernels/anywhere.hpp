#pragma once

/// Marks a function that both the host and a GPU run.
#ifdef __CUDACC__
#define PACELINE_ANYWHERE __host__ __device__
#else
#define PACELINE_ANYWHERE
#endif

// A libcuda.so.1 that says that it runs CUDA 11.4, for the real CUDA runtime to refuse.

extern "C" int cuDriverGetVersion(int* version) {  // NOLINT(readability-identifier-naming)
  *version = 11040;
  return 0;
}

//@ one block
//@ 128 threads
#include "case.h"

KERNEL overwrites_a_third_reader(int* a, int* b, bool fixed) {
  __shared__ volatile int value;
  const int warp = threadIdx.x / 32;
  if (threadIdx.x == 0) value = 1;
  __syncthreads();
  if (threadIdx.x % 32 == 0) a[warp] = value;
  if (fixed) __syncthreads();
  if (warp != 1) PTX("bar.sync 1, 96;");
  if (threadIdx.x == 96) value = 2;  // FAULT
}

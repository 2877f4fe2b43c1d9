#include "case.h"

KERNEL sums_an_absent_lane(int* a, int* b, bool fixed) {
  int sum = threadIdx.x;
  if (threadIdx.x >= 20) return;
  for (int step = 16; step; step /= 2) {
    const int other = __shfl_down_sync(0xfffff, sum, step);  // FAULT
    sum += fixed && threadIdx.x + step >= 20 ? 0 : other;
  }
  if (threadIdx.x == 0) a[blockIdx.x] = sum;
}

#include "case.h"

KERNEL trusts_volatile_lanes(int* a, int* b) {
  __shared__ volatile int partial[32];
  partial[threadIdx.x] = a[THREAD];
  b[THREAD] = partial[threadIdx.x ^ 1];  // FAULT
}

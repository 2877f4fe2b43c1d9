#include "case.h"

KERNEL adds_before_the_zero_is_seen(int* a, int* b) {
  __shared__ int sum;
  if (threadIdx.x == 0) sum = 0;
  b[THREAD] = atomicAdd(&sum, a[THREAD]);  // FAULT
}

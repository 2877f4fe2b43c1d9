#include "case.h"

KERNEL acquires_in_one_lane(int* a, int* b, bool fixed) {
  if (THREAD == 0) {
    a[0] = 7;
    __threadfence();
    atomicExch(a + 32, 1);
  } else if (THREAD == 32) {
    while (!atomicAdd(a + 32, 0)) {}
    __threadfence();
  }
  if (fixed) __syncwarp();
  else __ballot_sync(~0u, 1);
  if (THREAD == 33) *b = a[0];  // FAULT
}

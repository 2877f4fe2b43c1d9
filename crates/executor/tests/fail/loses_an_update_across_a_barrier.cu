//@ one block
#include "case.h"

KERNEL loses_an_update_across_a_barrier(int* a, int* b, bool fixed) {
  int* count = a + (fixed ? threadIdx.x : threadIdx.x % 4);
  const int old = *count;
  __syncthreads();
  *count = old + 1;  // FAULT
}

#include "case.h"

KERNEL reads_a_bulk_copy_early(int* a, int* b, bool fixed) {
  __shared__ alignas(16) int tile[32];
  __shared__ Mbarrier barrier;
  if (threadIdx.x == 0) {
    barrier.init(1);
    barrier.arrive(sizeof tile);
    barrier.copy(tile, a, sizeof tile);
  }
  __syncthreads();
  if (fixed) WAIT_FOR(barrier, 0);
  b[THREAD] = tile[threadIdx.x];  // FAULT
}

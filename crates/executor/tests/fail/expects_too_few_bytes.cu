#include "case.h"

KERNEL expects_too_few_bytes(int* a, int* b, bool fixed) {
  __shared__ alignas(16) int tile[32];
  __shared__ Mbarrier barrier;
  if (threadIdx.x == 0) barrier.init(1);
  __syncthreads();
  if (threadIdx.x == 0) {
    barrier.arrive(fixed ? sizeof tile : 64);
    barrier.copy(tile, a, sizeof tile);
  }
  WAIT_FOR(barrier, 0);  // FAULT
  b[THREAD] = tile[threadIdx.x];
}

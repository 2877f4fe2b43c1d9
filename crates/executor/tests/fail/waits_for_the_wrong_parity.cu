#include "case.h"

KERNEL waits_for_the_wrong_parity(int* a, int* b, bool fixed) {
  __shared__ Mbarrier barrier;
  if (threadIdx.x == 0) barrier.init(1);
  __syncthreads();
  if (threadIdx.x == 0) barrier.arrive();
  WAIT_FOR(barrier, fixed ? 0 : 1);  // FAULT
}

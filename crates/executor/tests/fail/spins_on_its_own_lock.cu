#include "case.h"

KERNEL spins_on_its_own_lock(int* a, int* b, bool fixed) {
  __shared__ int lock;
  if (threadIdx.x == 0) lock = 0;
  __syncthreads();
  while (atomicCAS(&lock, 0, 1)) {}  // FAULT
  if (fixed) atomicExch(&lock, 0);
}

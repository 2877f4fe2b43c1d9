//@ one block
//@ 64 threads
#include "case.h"

KERNEL reads_its_writes_as_constants(int* a, int* b, bool fixed) {
  b[threadIdx.x] = threadIdx.x;
  __syncthreads();
  a[threadIdx.x] = fixed ? __ldcg(b + (threadIdx.x ^ 32)) : __ldg(b + (threadIdx.x ^ 32));  // FAULT
}

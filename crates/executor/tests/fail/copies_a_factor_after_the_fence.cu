//@ one block
//@ 128 threads
#include "case.h"

KERNEL copies_a_factor_after_the_fence(int* a, int* b, bool fixed) {
  __shared__ alignas(128) int tile[32];
  if (!fixed) PTX("wgmma.fence.sync.aligned;");
  if (threadIdx.x < 32) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.wait_all;"
                 ::"r"(shared_address(tile + threadIdx.x)), "l"(a + threadIdx.x) : "memory");
  }
  if (fixed) PTX("wgmma.fence.sync.aligned;");
  float4 sums = {};
  MULTIPLY(sums, tile);  // FAULT
  WAIT_FOR_PRODUCTS(sums);
  if (threadIdx.x < 64) b[threadIdx.x] = sums.x;
}

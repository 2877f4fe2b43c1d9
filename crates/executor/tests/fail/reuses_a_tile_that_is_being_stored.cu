#include "case.h"

KERNEL reuses_a_tile_that_is_being_stored(int* a, int* b, bool fixed) {
  __shared__ alignas(16) int tile[32];
  tile[threadIdx.x] = 1;
  PTX("fence.proxy.async;");
  __syncthreads();
  if (threadIdx.x == 0) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 128;" ::"l"(b + THREAD), "r"(shared_address(tile)) : "memory");
    PTX("cp.async.bulk.commit_group;");
    if (fixed) PTX("cp.async.bulk.wait_group.read 0;");
  }
  __syncthreads();
  tile[threadIdx.x] = 2;  // FAULT
}

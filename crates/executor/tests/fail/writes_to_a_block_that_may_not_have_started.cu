//@ clusters of two
#include <cooperative_groups.h>

#include "case.h"

KERNEL writes_to_a_block_that_may_not_have_started(int*, int* b, bool fixed) {
  __shared__ int inbox[32];
  const auto cluster = cooperative_groups::this_cluster();
  if (fixed) cluster.sync();
  cluster.map_shared_rank(inbox, 1 - cluster.block_rank())[threadIdx.x] = 1;  // FAULT
  cluster.sync();
  b[THREAD] = inbox[threadIdx.x];
}

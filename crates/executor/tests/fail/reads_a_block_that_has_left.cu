//@ clusters of two
#include <cooperative_groups.h>

#include "case.h"

KERNEL reads_a_block_that_has_left(int*, int* b) {
  __shared__ int own;
  const auto cluster = cooperative_groups::this_cluster();
  if (threadIdx.x == 0) own = 1;
  cluster.sync();
  b[THREAD] = *cluster.map_shared_rank(&own, 1 - cluster.block_rank());  // FAULT
}

#include "case.h"

KERNEL overruns_local_memory(int* a, int* b) {
  volatile int local[4] = {};
  b[THREAD] = local[a[0] + threadIdx.x];  // FAULT
}

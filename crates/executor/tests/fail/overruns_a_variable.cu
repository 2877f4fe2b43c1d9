#include "case.h"

__device__ double buf[64];

KERNEL overruns_a_variable(int* a, int*) {
  buf[THREAD + 1] = a[THREAD];  // FAULT
}

//@ one block
#include "case.h"

KERNEL loses_an_update(int* a, int* b, bool fixed) {
  if (fixed) atomicAdd(a + threadIdx.x % 4, 1);
  else ++a[threadIdx.x % 4];  // FAULT
}

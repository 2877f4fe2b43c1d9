#include "case.h"

__noinline__ __device__ int endless(int* a) {
  return *(volatile int*)a < 0 ? 1 : endless(a) / endless(a + 1);  // FAULT
}

KERNEL recurses_for_ever(int* a, int* b) { *b = endless(a); }

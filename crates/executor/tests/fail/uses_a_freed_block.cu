#include "case.h"

KERNEL uses_a_freed_block(int* a, int* b, bool fixed) {
  volatile int* block = (int*)malloc(4);
  *block = 1;
  if (!fixed) free((void*)block);
  b[THREAD] = *block;  // FAULT
  if (fixed) free((void*)block);
}

#include "case.h"

KERNEL uses_padding(int* a, int* b, bool fixed) {
  if (THREAD >= 8) return;
  for (int member = 0; member < 3; ++member) ((volatile int*)b)[4 * THREAD + member] = member;
  __syncwarp(0xff);
  const int4 padded = ((int4*)b)[THREAD ^ 1];
  ((int4*)b)[8 + THREAD] = padded;
  __syncwarp(0xff);
  const int4 copy = ((int4*)b)[8 + (THREAD ^ 1)];  // FAULT
  a[THREAD] = copy.x + (fixed ? copy.z : copy.w);
}

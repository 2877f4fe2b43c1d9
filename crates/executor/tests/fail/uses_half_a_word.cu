#include "case.h"

KERNEL uses_half_a_word(int* a, int* b, bool fixed) {
  ((volatile short*)b)[2 * THREAD] = 5;
  const unsigned word = ((volatile unsigned*)b)[THREAD];  // FAULT
  a[THREAD] = 1 + (word >> (fixed ? 0 : 16) & 0xffff);
}

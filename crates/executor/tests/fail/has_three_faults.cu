//@ keeps going
#include "case.h"

KERNEL has_three_faults(volatile int* a, volatile int* b) {
  a[THREAD + 64] = 1;  // FAULT
  *(volatile int*)((volatile char*)b + 1) = 2;  // FAULT
  *(int*)a = THREAD;  // FAULT
}

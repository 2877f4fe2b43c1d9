//@ one block
//@ short time limit
#include "case.h"

KERNEL waits_for_a_flag(int* a, int*) {
  while (!*(volatile int*)a) {}  // FAULT
}

#include "case.h"

KERNEL branches_on_an_unset_local(int* a, int* b, bool fixed) {
  volatile int local[4];
  local[a[0]] = 1;
  if (fixed) local[a[0] + 1] = 1;
  if (local[a[1] + 1]) b[THREAD] = 1;  // FAULT
}

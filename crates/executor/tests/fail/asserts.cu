#include <cassert>

#include "case.h"

KERNEL asserts(int* a, int*) {
  assert(a[THREAD] > 0);  // FAULT
}

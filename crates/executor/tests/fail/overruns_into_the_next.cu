#include "case.h"

KERNEL overruns_into_the_next(int* a, int* b) {
  b[THREAD] = a[THREAD + 1];  // FAULT
}

#include "case.h"

KERNEL divides_by_zero(int* a, int* b) {
  b[THREAD] = 7 / a[THREAD];  // FAULT
}

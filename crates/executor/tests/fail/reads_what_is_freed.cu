//@ first buffer freed
#include "case.h"

KERNEL reads_what_is_freed(int* a, int* b) {
  b[THREAD] = a[THREAD];  // FAULT
}

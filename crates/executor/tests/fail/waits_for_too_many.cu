#include "case.h"

KERNEL waits_for_too_many(int*, int*) {
  asm volatile("bar.sync 1, 64;");  // FAULT
}

#include "case.h"

KERNEL adds_with_too_small_a_scope(int* a, int*) {
  atomicAdd_block(a, 1);  // FAULT
}

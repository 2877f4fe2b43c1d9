#include "case.h"

KERNEL raises_one_flag(int* a, int* b, bool fixed) {
  if (fixed) atomicOr(a, 1);
  else *a = 1;  // WARNING
}

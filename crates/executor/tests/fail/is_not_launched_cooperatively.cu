#include <cooperative_groups.h>

#include "case.h"

KERNEL is_not_launched_cooperatively(int*, int*) {
  cooperative_groups::this_grid().sync();  // FAULT
}

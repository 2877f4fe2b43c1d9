#include "case.h"

KERNEL polls_and_never_acquires(int* a, int* b, bool fixed) {
  if (threadIdx.x) return;
  if (blockIdx.x == 0) {
    a[0] = 7;
    asm volatile("st.release.gpu.u32 [%0], 1;" ::"l"(a + 32) : "memory");
    return;
  }
  while (!*(volatile int*)(a + 32)) {}
  if (fixed) __threadfence();
  *b = a[0];  // FAULT
}

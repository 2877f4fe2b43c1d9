// The kernels of the library plan, in which cuBLAS does the matrix products.
// Each row's gates arrive whole as its bias.
#include "lltm.h"

LLTM_CONTRACT(1);

#include "gates.cuh"

LLTM_PARAM(FORWARD_GATE_THREADS, 256);

// One thread an element: 4 values read and up to 6 written, all coalesced.
template <typename T>
__device__ void forward_gates(const LltmForward<T>& a) {
  const long long element = (long long)blockIdx.x * FORWARD_GATE_THREADS + threadIdx.x;
  if (element >= (long long)a.batch * a.state) return;
  apply_gates(a, element / a.state, int(element % a.state), T(0), T(0), T(0));
}

LLTM_FORWARD(forward_gates, block(FORWARD_GATE_THREADS), grid(ceil_div(batch * state, FORWARD_GATE_THREADS)));

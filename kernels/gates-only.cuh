// The kernels that go with cuBLAS's products.

LLTM_PARAM(FORWARD_GATE_THREADS, 256);
LLTM_PARAM(BACKWARD_GATE_THREADS, 64, 128, 256);

// One thread an element: 4 values read and up to 6 written, all coalesced.
template <typename T>
__device__ void forward_gates(const LltmForward<T>& a) {
  const long long element = (long long)blockIdx.x * FORWARD_GATE_THREADS + threadIdx.x;
  if (element < (long long)a.batch * a.state) finish_forward(a, element / a.state, element % a.state, {});
}

// One thread an element: up to 7 values read and 4 written, all coalesced.
template <typename T>
__device__ void backward_gates(const LltmBackward<T>& a) {
  const long long element = (long long)blockIdx.x * BACKWARD_GATE_THREADS + threadIdx.x;
  const long long row = element / a.state, column = element % a.state;
  if (row < a.batch) store_derivatives(a, row, column, derivatives(a, row, column));
}

LLTM_GATES_FORWARD(forward_gates, types(f32, f64, f16, bf16), block(FORWARD_GATE_THREADS),
                   grid(ceil_div(batch * state, FORWARD_GATE_THREADS)));
LLTM_GATES_BACKWARD(backward_gates, types(f32, f64, f16, bf16), block(BACKWARD_GATE_THREADS),
                    grid(ceil_div(batch * state, BACKWARD_GATE_THREADS)));

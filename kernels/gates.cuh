// The pointwise half of the cell.
//
// Forward saves four slopes for each element, as [B, 4, S], so that backward only multiplies:
// those of new_cell by i, of new_h by o, of new_cell by z, and of new_h by new_cell.

LLTM_PARAM(BACKWARD_GATE_THREADS, 64, 128, 256);

// exp, expm1 and tanh are overloaded, so float stays float and double stays double.
template <typename T>
__device__ __forceinline__ T sigmoid(T x) {
  return T(1) / (T(1) + exp(-x));
}

// Finishes one element, given its three products.
template <typename T>
__device__ __forceinline__ void apply_gates(const LltmForward<T>& a, long long row, int column, T i, T o, T z) {
  const long long state = a.state;
  const T* bias = a.bias + row * a.bias_stride + column;
  const T input_gate = sigmoid(i + bias[0]);
  const T output_gate = sigmoid(o + bias[state]);
  z += bias[2 * state];
  // Selects, not masks or min: those turn a large z into NaN, or swallow a NaN.
  const T candidate = z > T(0) ? z : expm1(z);
  const T cell = a.old_cell[row * state + column] + candidate * input_gate;
  const T squashed = tanh(cell);
  a.new_cell[row * state + column] = cell;
  a.new_h[row * state + column] = squashed * output_gate;
  if (a.saved) {
    T* slopes = a.saved + row * 4 * state + column;
    slopes[0] = candidate * input_gate * (T(1) - input_gate);
    slopes[state] = squashed * output_gate * (T(1) - output_gate);
    slopes[2 * state] = input_gate * (z > T(0) ? T(1) : exp(z));
    slopes[3 * state] = output_gate * (T(1) - squashed * squashed);
  }
}

// One thread an element: up to 7 values read and 4 written, all coalesced.
template <typename T>
__device__ void backward_gates(const LltmBackward<T>& a) {
  const long long state = a.state;
  const long long element = (long long)blockIdx.x * BACKWARD_GATE_THREADS + threadIdx.x;
  if (element >= a.batch * state) return;
  const long long row = element / state, column = element % state;
  const T* slopes = a.saved + row * 4 * state + column;
  const T d_h = lltm_read(a.grad_h, row, column) + lltm_read(a.grad_h_later, row, column);
  const T d_cell = lltm_read(a.grad_cell, row, column) + d_h * slopes[3 * state];
  const T d_i = d_cell * slopes[0], d_o = d_h * slopes[state], d_z = d_cell * slopes[2 * state];
  T* d_gates = a.d_gates + row * 3 * state + column;
  d_gates[0] = d_i;
  d_gates[state] = d_o;
  d_gates[2 * state] = d_z;
  if (a.d_old_cell) a.d_old_cell[element] = d_cell;
}

LLTM_BACKWARD(backward_gates, block(BACKWARD_GATE_THREADS), grid(ceil_div(batch * state, BACKWARD_GATE_THREADS)));

// The pointwise half of the cell.
//
// Forward saves four slopes for each element, as [B, 4, S], so that backward only multiplies:
// those of new_cell by i, of new_h by o, of new_cell by z, and of new_h by new_cell.

template <typename Sum>
struct Slopes {
  Sum i, o, z, cell;
};

template <typename Sum>
struct Activated {
  Sum h, cell;
  Slopes<Sum> slopes;
};

// The gradients of one element's three gates, and of its old cell state.
template <typename Sum>
struct alignas(16) Derivatives {
  Sum gate[3], cell;
};

__device__ __forceinline__ int divide_up(int a, int b) { return (a + b - 1) / b; }

// exp, expm1 and tanh are overloaded, so float stays float and double stays double.
template <typename Sum>
__device__ __forceinline__ Sum sigmoid(Sum x) {
  return Sum(1) / (Sum(1) + exp(-x));
}

template <typename Sum>
__device__ __forceinline__ Activated<Sum> activate(Sum i, Sum o, Sum z, Sum old_cell) {
  const Sum input_gate = sigmoid(i), output_gate = sigmoid(o);
  // Selects, not masks or min: those turn a large z into NaN, or swallow a NaN.
  const Sum candidate = z > Sum(0) ? z : expm1(z);
  const Sum cell = old_cell + candidate * input_gate;
  const Sum squashed = tanh(cell);
  return {squashed * output_gate,
          cell,
          {candidate * input_gate * (Sum(1) - input_gate), squashed * output_gate * (Sum(1) - output_gate),
           input_gate * (z > Sum(0) ? Sum(1) : exp(z)), output_gate * (Sum(1) - squashed * squashed)}};
}

template <typename Sum>
__device__ __forceinline__ Derivatives<Sum> differentiate(const Slopes<Sum>& slopes, Sum d_h, Sum grad_cell) {
  const Sum d_cell = grad_cell + d_h * slopes.cell;
  return {{d_cell * slopes.i, d_h * slopes.o, d_cell * slopes.z}, d_cell};
}

// Here and below, a sequence's rows are counted over all of its steps.
template <typename Arguments, typename Sum>
__device__ __forceinline__ void save_slopes(const Arguments& a, long long row, int column, const Slopes<Sum>& slopes) {
  if (!a.saved) return;
  Sum* saved = a.saved + row * 4 * a.state + column;
  saved[0] = slopes.i;
  saved[a.state] = slopes.o;
  saved[2 * a.state] = slopes.z;
  saved[3 * a.state] = slopes.cell;
}

template <typename Sum>
__device__ __forceinline__ Slopes<Sum> load_slopes(const Sum* saved, int state, long long row, int column) {
  saved += row * 4 * state + column;
  return {saved[0], saved[state], saved[2 * state], saved[3 * state]};
}

template <typename Arguments, typename Sum>
__device__ __forceinline__ void store_d_gates(const Arguments& a, long long row, int column, const Derivatives<Sum>& d) {
#pragma unroll
  for (int gate = 0; gate < 3; ++gate) a.d_gates[row * 3 * a.state + gate * a.state + column] = d.gate[gate];
}

// Finishes one element of a step, given its three products.
template <typename T>
__device__ __forceinline__ void finish_forward(const LltmForward<T>& a, long long row, int column,
                                               const LltmSum<T> (&product)[3]) {
  const T* bias = a.bias + row * a.bias_stride + column;
  const auto next = activate(product[0] + bias[0], product[1] + bias[a.state], product[2] + bias[2 * a.state],
                             lltm_old_cell(a, row, column));
  a.new_h[row * a.state + column] = next.h;
  lltm_set_new_cell(a, row, column, next.cell);
  save_slopes(a, row, column, next.slopes);
}

template <typename T>
__device__ __forceinline__ Derivatives<LltmSum<T>> derivatives(const LltmBackward<T>& a, long long row, int column) {
  const LltmSum<T> d_h = lltm_read(a.grad_h, row, column) + lltm_read(a.grad_h_later, row, column);
  return differentiate(load_slopes(a.saved, a.state, row, column), d_h, lltm_grad_cell(a, row, column));
}

template <typename T>
__device__ __forceinline__ void store_derivatives(const LltmBackward<T>& a, long long row, int column,
                                                  const Derivatives<LltmSum<T>>& d) {
  store_d_gates(a, row, column, d);
  lltm_set_d_old_cell(a, row, column, d.cell);
}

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

// In float these have no branch, since a sequence waits for them at every step. The card's own
// approximations are within 2 ulp, and results below 2^-126 are 0.
__device__ __forceinline__ float exponential(float x) {
  constexpr float LOG2_E = 1.44269504f;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * LOG2_E));
  return x;
}

__device__ __forceinline__ float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// For x <= 0. Near 0 the difference would cancel, and Taylor's series is within an ulp.
__device__ __forceinline__ float exponential_minus_one(float x) {
  const float rest = 1 / 2.f + x * (1 / 6.f + x * (1 / 24.f + x * (1 / 120.f + x * (1 / 720.f + x * (1 / 5040.f)))));
  const float series = x + x * x * rest, difference = exponential(x) - 1;
  return x > -0.4f ? series : difference;
}

__device__ __forceinline__ float squash(float x) {
  const float below = exponential_minus_one(-2 * fabsf(x));
  return copysignf(below * reciprocal(2 + below), x);
}

__device__ __forceinline__ double exponential(double x) { return exp(x); }
__device__ __forceinline__ double reciprocal(double x) { return 1 / x; }
__device__ __forceinline__ double exponential_minus_one(double x) { return expm1(x); }
__device__ __forceinline__ double squash(double x) { return tanh(x); }

template <typename Sum>
__device__ __forceinline__ Sum sigmoid(Sum x) {
  return reciprocal(Sum(1) + exponential(-x));
}

template <typename Sum>
__device__ __forceinline__ Activated<Sum> activate(Sum i, Sum o, Sum z, Sum old_cell) {
  const Sum input_gate = sigmoid(i), output_gate = sigmoid(o);
  const Sum below_zero = exponential_minus_one(z), slope_below_zero = exponential(z);
  // Selects, not masks or min: those turn a large z into NaN, or swallow a NaN.
  const Sum candidate = z > Sum(0) ? z : below_zero;
  const Sum cell = old_cell + candidate * input_gate;
  const Sum squashed = squash(cell);
  return {squashed * output_gate,
          cell,
          {candidate * input_gate * (Sum(1) - input_gate), squashed * output_gate * (Sum(1) - output_gate),
           input_gate * (z > Sum(0) ? Sum(1) : slope_below_zero), output_gate * (Sum(1) - squashed * squashed)}};
}

template <typename Sum>
__device__ __forceinline__ Derivatives<Sum> differentiate(const Slopes<Sum>& slopes, Sum d_h, Sum grad_cell) {
  const Sum d_cell = grad_cell + d_h * slopes.cell;
  return {{d_cell * slopes.i, d_h * slopes.o, d_cell * slopes.z}, d_cell};
}

// These three take the address of an element's first value.
template <typename Sum>
__device__ __forceinline__ void store_slopes(Sum* saved, int state, const Slopes<Sum>& slopes) {
  saved[0] = slopes.i;
  saved[state] = slopes.o;
  saved[2 * state] = slopes.z;
  saved[3 * state] = slopes.cell;
}

template <typename Sum>
__device__ __forceinline__ Slopes<Sum> load_slopes(const Sum* saved, int state) {
  return {saved[0], saved[state], saved[2 * state], saved[3 * state]};
}

template <typename T>
__device__ __forceinline__ void store_d_gates(T* d_gates, int state, const Derivatives<LltmSum<T>>& d) {
#pragma unroll
  for (int gate = 0; gate < 3; ++gate) d_gates[gate * state] = d.gate[gate];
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
  if (a.saved) store_slopes(a.saved + row * 4 * a.state + column, a.state, next.slopes);
}

template <typename T>
__device__ __forceinline__ Derivatives<LltmSum<T>> derivatives(const LltmBackward<T>& a, long long row, int column) {
  const LltmSum<T> d_h = lltm_read(a.grad_h, row, column) + lltm_read(a.grad_h_later, row, column);
  return differentiate(load_slopes(a.saved + row * 4 * a.state + column, a.state), d_h, lltm_grad_cell(a, row, column));
}

template <typename T>
__device__ __forceinline__ void store_derivatives(const LltmBackward<T>& a, long long row, int column,
                                                  const Derivatives<LltmSum<T>>& d) {
  store_d_gates(a.d_gates + row * 3 * a.state + column, a.state, d);
  lltm_set_d_old_cell(a, row, column, d.cell);
}

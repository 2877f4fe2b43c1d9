// Naive: one thread for each element of each result. It gains nothing but is short, and right at
// every shape. `profile` shows its cost: neighbouring threads read rows of weights that lie far apart.
#include "lltm.h"

LLTM_CONTRACT(2);

#include "gates.cuh"

LLTM_PARAM(THREADS, 128, 64, 256);

__device__ __forceinline__ long long own_element() { return (long long)blockIdx.x * THREADS + threadIdx.x; }

// An element of [old_h, input].
template <typename Arguments>
__device__ __forceinline__ auto joined(const Arguments& a, long long row, int k) {
  return k < a.state ? a.old_h[row * a.state + k] : a.input[row * a.features + (k - a.state)];
}

template <typename T>
__device__ void forward(const LltmForward<T>& a) {
  const long long row = own_element() / a.state, column = own_element() % a.state, depth = a.state + a.features;
  if (row >= a.batch) return;
  LltmSum<T> product[3] = {};
  for (int k = 0; k < depth; ++k) {
    for (int gate = 0; gate < 3; ++gate) product[gate] += joined(a, row, k) * a.weights[(gate * a.state + column) * depth + k];
  }
  finish_forward(a, row, column, product);
}

template <typename T>
__device__ void backward_gates(const LltmBackward<T>& a) {
  const long long row = own_element() / a.state, column = own_element() % a.state;
  if (row < a.batch) store_derivatives(a, row, column, derivatives(a, row, column));
}

// [d_old_h, d_input] = d_gates * weights
template <typename T>
__device__ void backward_inputs(const LltmBackward<T>& a) {
  const long long depth = a.state + a.features, gates = 3 * a.state;
  const long long row = own_element() / depth, k = own_element() % depth;
  if (row >= a.batch) return;
  LltmSum<T> sum = 0;
  for (int gate = 0; gate < gates; ++gate) sum += a.d_gates[row * gates + gate] * a.weights[gate * depth + k];
  if (k < a.state && a.d_old_h) a.d_old_h[row * a.state + k] = sum;
  if (k >= a.state && a.d_input) a.d_input[row * a.features + (k - a.state)] = sum;
}

// d_weights = d_gates^T * [old_h, input]. A row's first thread also writes d_bias.
template <typename T>
__device__ void backward_parameters(const LltmBackward<T>& a) {
  const long long depth = a.state + a.features, gates = 3 * a.state;
  const long long gate = own_element() / depth, k = own_element() % depth;
  if (gate >= gates) return;
  LltmSum<T> sum = 0, bias_sum = 0;
  for (long long row = 0; row < a.batch; ++row) {
    sum += a.d_gates[row * gates + gate] * joined(a, row, k);
    bias_sum += a.d_gates[row * gates + gate];
  }
  if (a.d_weights) a.d_weights[gate * depth + k] = sum;
  if (a.d_bias && k == 0) a.d_bias[gate] = bias_sum;
}

LLTM_FORWARD(forward, types(f32, f64, f16, bf16), block(THREADS), grid(ceil_div(batch * state, THREADS)));
LLTM_BACKWARD(backward_gates, types(f32, f64, f16, bf16), block(THREADS), grid(ceil_div(batch * state, THREADS)));
LLTM_BACKWARD(backward_inputs, types(f32, f64, f16, bf16), block(THREADS),
              grid((wants_old_h || wants_input) * ceil_div(batch * (state + features), THREADS)));
LLTM_BACKWARD(backward_parameters, types(f32, f64, f16, bf16), block(THREADS),
              grid((wants_weights || wants_bias) * ceil_div(3 * state * (state + features), THREADS)));

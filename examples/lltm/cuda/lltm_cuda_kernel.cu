// The pointwise half of the LLTM cell, with one thread for each element of the state.
#include "lltm_cuda_kernel.h"

namespace {

constexpr int THREADS = 128;

// Rows are laid end to end along x: a grid's y stops at 65,535, and a block for each row would idle at a small state.
dim3 grid_for(int64_t batch, int64_t state) {
  return dim3((batch * state + THREADS - 1) / THREADS);
}

struct Place {
  int64_t row, column;
};

// A thread with no element gets a row past the last.
__device__ Place thread_place(int64_t state) {
  const int64_t index = int64_t(blockIdx.x) * THREADS + threadIdx.x;
  return {index / state, index % state};
}

// exp, expm1 and tanh are overloaded, so float stays float and double stays double.
template <typename T>
__device__ T sigmoid(T x) {
  return 1 / (1 + exp(-x));
}

// expm1 keeps the digits of a small z, which subtracting 1 from exp would cancel.
template <typename T>
__device__ T elu(T z) {
  return z > 0 ? z : expm1(z);
}

// A select, not a product with a mask: exp overflows at a large z, and 0 * inf is NaN.
template <typename T>
__device__ T elu_slope(T z) {
  return z > 0 ? T(1) : exp(z);
}

template <typename T>
__global__ void lltm_forward(const T* gates, const T* old_cell, T* new_h, T* new_cell, int64_t batch, int64_t state) {
  const auto [row, column] = thread_place(state);
  if (row >= batch) return;
  const int64_t element = row * state + column, gate = row * 3 * state + column;
  const T input_gate = sigmoid(gates[gate]), output_gate = sigmoid(gates[gate + state]), z = gates[gate + 2 * state];
  const T cell = old_cell[element] + elu(z) * input_gate;
  new_cell[element] = cell;
  new_h[element] = tanh(cell) * output_gate;
}

// The activations are computed again, so that forward need not write them.
template <typename T>
__global__ void lltm_backward(const T* grad_h, const T* grad_cell, const T* gates, const T* new_cell, T* d_gates,
                              T* d_old_cell, int64_t batch, int64_t state) {
  const auto [row, column] = thread_place(state);
  if (row >= batch) return;
  const int64_t element = row * state + column, gate = row * 3 * state + column;
  const T input_gate = sigmoid(gates[gate]), output_gate = sigmoid(gates[gate + state]), z = gates[gate + 2 * state];
  const T squashed = tanh(new_cell[element]), d_h = grad_h[element];
  const T d_cell = grad_cell[element] + d_h * output_gate * (1 - squashed * squashed);
  d_old_cell[element] = d_cell;
  d_gates[gate] = d_cell * elu(z) * input_gate * (1 - input_gate);
  d_gates[gate + state] = d_h * squashed * output_gate * (1 - output_gate);
  d_gates[gate + 2 * state] = d_cell * input_gate * elu_slope(z);
}

}  // namespace

template <typename T>
void launch_forward(const T* gates, const T* old_cell, T* new_h, T* new_cell, int64_t batch, int64_t state,
                    cudaStream_t stream) {
  if (batch * state == 0) return;  // An empty grid is an error.
  lltm_forward<<<grid_for(batch, state), THREADS, 0, stream>>>(gates, old_cell, new_h, new_cell, batch, state);
}

template <typename T>
void launch_backward(const T* grad_h, const T* grad_cell, const T* gates, const T* new_cell, T* d_gates,
                     T* d_old_cell, int64_t batch, int64_t state, cudaStream_t stream) {
  if (batch * state == 0) return;
  lltm_backward<<<grid_for(batch, state), THREADS, 0, stream>>>(grad_h, grad_cell, gates, new_cell, d_gates,
                                                                d_old_cell, batch, state);
}

#define INSTANTIATE(T)                                                                      \
  template void launch_forward(const T*, const T*, T*, T*, int64_t, int64_t, cudaStream_t); \
  template void launch_backward(const T*, const T*, const T*, const T*, T*, T*, int64_t, int64_t, cudaStream_t)

INSTANTIATE(float);
INSTANTIATE(double);

// The kernels' launchers, for float and double. They take raw pointers so that nvcc compiles no PyTorch header,
// which would take minutes in place of seconds.
//
// Tensors are contiguous. `gates` and `d_gates` are [batch, 3 * state], and the rest are [batch, state].
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

template <typename T>
void launch_forward(const T* gates, const T* old_cell, T* new_h, T* new_cell, int64_t batch, int64_t state,
                    cudaStream_t stream);

template <typename T>
void launch_backward(const T* grad_h, const T* grad_cell, const T* gates, const T* new_cell, T* d_gates,
                     T* d_old_cell, int64_t batch, int64_t state, cudaStream_t stream);

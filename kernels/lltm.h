// The contract between lltm-bench and a kernel file, version 1.
//
// With batch B, features F and state size S, one step is
//
//   (i, o, z) = the three S-wide column blocks of [old_h, input] * weights^T + bias
//   new_cell  = old_cell + elu(z) * sigmoid(i)
//   new_h     = tanh(new_cell) * sigmoid(o)
//
// Tensors are dense and in row order unless a stride is given. They are aligned to one element
// and no more. Outputs start with arbitrary contents and overlap nothing. B and S are at least 1;
// F may be 0, and `input` is then null.
#ifndef LLTM_H
#define LLTM_H

#define LLTM_CONTRACT_VERSION 1

template <typename T>
struct LltmForward {
  const T* input;     // [B, F]
  const T* weights;   // [3S, S + F]
  const T* bias;      // Row b's 3S values start at bias + b * bias_stride.
  const T* old_h;     // [B, S]
  const T* old_cell;  // [B, S]
  T* new_h;           // [B, S]
  T* new_cell;        // [B, S]
  T* saved;           // 4 * B * S values of your choice for backward; null with gradients off.
  // 0 for one step. In a sequence, F is 0 and each row's bias holds its projected input.
  long long bias_stride;
  int batch, features, state;
};

// An incoming gradient, [B, S]. Strides may be 0; null stands for all zeros.
template <typename T>
struct LltmGradient {
  const T* data;
  long long row_stride, column_stride;
};

template <typename T>
struct LltmBackward {
  const T* input;
  const T* weights;
  const T* old_h;
  const T* saved;
  // new_h's gradient is grad_h + grad_h_later; the second comes from a sequence's next step.
  LltmGradient<T> grad_h, grad_h_later, grad_cell;
  T* d_gates;  // [B, 3S], the gradient of (i, o, z). Always to be written.
  // Each of the five is null when it is not wanted.
  T* d_input;     // [B, F]
  T* d_weights;   // [3S, S + F]
  T* d_bias;      // [3S]
  T* d_old_h;     // [B, S]
  T* d_old_cell;  // [B, S]
  int batch, features, state;
};

static_assert(sizeof(LltmForward<float>) == 88 && sizeof(LltmBackward<float>) == 168,
              "lltm-bench fills these structs, so their layout cannot change");

#ifdef __CUDACC__

template <typename T>
__device__ __forceinline__ T lltm_read(const LltmGradient<T>& gradient, long long row, long long column) {
  return gradient.data ? gradient.data[row * gradient.row_stride + column * gradient.column_stride] : T(0);
}

// lltm-bench reads the declarations below from the file's text: write them outside any #if.

// The version of this contract that the file is written against.
#define LLTM_CONTRACT(version) static_assert(version <= LLTM_CONTRACT_VERSION, "this lltm.h is too old")

// A tunable constant: its name, its default, then any other values worth trying.
#define LLTM_PARAM(name, value, ...) constexpr int name = value

// A condition on the parameters.
#define LLTM_REQUIRE(condition) static_assert(condition, #condition)

// One launch of `template <typename T> __device__ void kernel(const LltmForward<T>&)`, or of the
// same for LltmBackward. A pass runs its launches in the order written:
//
//   LLTM_FORWARD(kernel, block(x[, y[, z]]), grid(x[, y[, z]])[, shared(bytes)]);
//
// Sizes are C integer expressions with ceil_div, min and max. `block` may use parameters. `grid`
// and `shared` may also use batch, features, state, element_bytes and, as 0 or 1, wants_input,
// wants_weights, wants_bias and wants_old_h. An empty grid is not launched.
#define LLTM_FORWARD(kernel, block, ...) LLTM_BOTH_TYPES(kernel, LltmForward, LLTM_THREADS_##block)
#define LLTM_BACKWARD(kernel, block, ...) LLTM_BOTH_TYPES(kernel, LltmBackward, LLTM_THREADS_##block)

#define LLTM_THREADS_block(...) lltm_geometry::threads(__VA_ARGS__)
#define LLTM_BOTH_TYPES(kernel, Arguments, threads)                  \
  namespace lltm_geometry {                                          \
  constexpr int kernel##_threads = threads;                          \
  }                                                                  \
  LLTM_ENTRY(kernel##_f32, kernel<float>, Arguments<float>, lltm_geometry::kernel##_threads)    \
  LLTM_ENTRY(kernel##_f64, kernel<double>, Arguments<double>, lltm_geometry::kernel##_threads)  \
  static_assert(lltm_geometry::kernel##_threads <= 1024, "a block has at most 1024 threads")

#define LLTM_ENTRY(entry, body, Arguments, threads) \
  extern "C" __global__ void __launch_bounds__(threads) entry(const Arguments arguments) { body(arguments); }

namespace lltm_geometry {
constexpr int threads(int x, int y = 1, int z = 1) { return x * y * z; }
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int min(int a, int b) { return a < b ? a : b; }
constexpr int max(int a, int b) { return a < b ? b : a; }
}  // namespace lltm_geometry

#endif
#endif

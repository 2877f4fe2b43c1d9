// The contract between lltm-bench and a kernel file, version 3. Each version only adds to the last.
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

#define LLTM_CONTRACT_VERSION 3

#ifdef __CUDACC__

// The 16-bit types, with the bits of __half and __nv_bfloat16. They read as float, and round to nearest.
struct lltm_f16 {
  unsigned short bits;
  lltm_f16() = default;
  __device__ lltm_f16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct lltm_bf16 {
  unsigned short bits;
  lltm_bf16() = default;
  __device__ lltm_bf16(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const unsigned whole = __float_as_uint(value);
    bits = value != value ? 0x7fff : (whole + 0x7fff + (whole >> 16 & 1)) >> 16;
#endif
  }
  __device__ operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

// The type of sums and of gate maths: float for the 16-bit types, and otherwise T.
template <typename T>
using LltmSum = decltype(T() * 1.0f);

#else
template <typename T>
using LltmSum = T;
#endif

struct LltmScratch {
  void* workspace;     // As many bytes as the pass's launches ask for, aligned to 16, with arbitrary contents.
  unsigned* arrivals;  // For lltm_grid_sync, in a cooperative launch.
};

template <typename T>
struct LltmForward {
  const T* input;     // [B, F]
  const T* weights;   // [3S, S + F]
  const T* bias;      // Row b's 3S values start at bias + b * bias_stride.
  const T* old_h;     // [B, S]
  const T* old_cell;  // [B, S]
  T* new_h;           // [B, S]
  T* new_cell;        // [B, S]
  LltmSum<T>* saved;  // 4 * B * S values of your choice for backward; null with gradients off.
  // 0 for one step. In a sequence, F is 0 and each row's bias holds its projected input.
  long long bias_stride;
  int batch, features, state;
  // A 16-bit sequence carries the cell state in float. Where one of these is not null, its
  // namesake above is. lltm_old_cell and lltm_set_new_cell choose.
  const LltmSum<T>* wide_old_cell;
  LltmSum<T>* wide_new_cell;
  LltmScratch scratch;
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
  const LltmSum<T>* saved;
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
  // As in LltmForward. lltm_grad_cell and lltm_set_d_old_cell choose.
  const LltmSum<T>* wide_grad_cell;  // [B, S]
  LltmSum<T>* wide_d_old_cell;
  LltmScratch scratch;
  T* joined;  // [B, S + F], or null: see LLTM_GATES_BACKWARD.
};

// A packed batch has rows of different lengths, the longest first. Its tensors hold only the rows that
// each step has, step after step. Only the layer has such batches, and it runs the built-in kernels.
struct LltmPacking {
  const long long* starts;   // [N + 1]: the rows before each step. Null if the batch is not packed.
  const long long* lengths;  // [B]
};

// All N steps of a sequence. cuBLAS has projected the input, so only the weights' first S columns are needed.
template <typename T>
struct LltmSequenceForward {
  const T* projected;  // [N, B, 3S]: input * weights[:, S:]^T + bias
  const T* weights;    // [3S, S + F]
  const T* old_h;      // [B, S]
  const T* old_cell;   // [B, S]
  T* new_h;            // [N, B, S]
  T* new_cell;         // [B, S], of the last step
  // 4 * B * S values for each step; null with gradients off. Keep the layout of your steps, since
  // one pass may run by steps while the other does not.
  LltmSum<T>* saved;
  int steps, batch, features, state;
  LltmScratch scratch;
  LltmPacking packing;
};

// cuBLAS makes d_input, d_weights and d_bias from d_gates afterwards.
template <typename T>
struct LltmSequenceBackward {
  const T* weights;
  const LltmSum<T>* saved;
  LltmGradient<T> grad_h;  // Step n's starts n * step_stride further on.
  long long step_stride;
  LltmGradient<T> grad_cell;  // Of the last step.
  T* d_gates;                 // [N, B, 3S]. Always to be written.
  T* d_old_h;                 // [B, S], or null
  T* d_old_cell;              // [B, S], or null
  int steps, batch, features, state;
  LltmScratch scratch;
  LltmPacking packing;
};

static_assert(sizeof(LltmForward<float>) == 120 && sizeof(LltmBackward<float>) == 208 &&
                  sizeof(LltmSequenceForward<float>) == 104 && sizeof(LltmSequenceBackward<float>) == 144,
              "lltm-bench fills these structs, so their fields cannot move");

#ifdef __CUDACC__

template <typename T>
__device__ __forceinline__ LltmSum<T> lltm_read(const LltmGradient<T>& gradient, long long row, long long column) {
  if (!gradient.data) return 0;
  return gradient.data[row * gradient.row_stride + column * gradient.column_stride];
}

template <typename T>
__device__ __forceinline__ LltmSum<T> lltm_old_cell(const LltmForward<T>& a, long long row, int column) {
  if (sizeof(T) == 2 && a.wide_old_cell) return a.wide_old_cell[row * a.state + column];
  return a.old_cell[row * a.state + column];
}

template <typename T>
__device__ __forceinline__ void lltm_set_new_cell(const LltmForward<T>& a, long long row, int column, LltmSum<T> value) {
  if (sizeof(T) == 2 && a.wide_new_cell) {
    a.wide_new_cell[row * a.state + column] = value;
  } else {
    a.new_cell[row * a.state + column] = value;
  }
}

template <typename T>
__device__ __forceinline__ LltmSum<T> lltm_grad_cell(const LltmBackward<T>& a, long long row, int column) {
  if (sizeof(T) == 2 && a.wide_grad_cell) return a.wide_grad_cell[row * a.state + column];
  return lltm_read(a.grad_cell, row, column);
}

// Does nothing if that gradient is not wanted.
template <typename T>
__device__ __forceinline__ void lltm_set_d_old_cell(const LltmBackward<T>& a, long long row, int column, LltmSum<T> value) {
  if (sizeof(T) == 2 && a.wide_d_old_cell) a.wide_d_old_cell[row * a.state + column] = value;
  if (a.d_old_cell) a.d_old_cell[row * a.state + column] = value;
}

// __syncthreads for the whole grid of a cooperative launch. Cooperative groups work too, but need nvcc.
__device__ __forceinline__ void lltm_grid_sync(const LltmScratch& scratch) {
  __syncthreads();
  if ((threadIdx.x | threadIdx.y | threadIdx.z) == 0) {
    const unsigned blocks = gridDim.x * gridDim.y * gridDim.z;
    unsigned before, now;
    asm volatile("atom.add.release.gpu.u32 %0, [%1], 1;" : "=r"(before) : "l"(scratch.arrivals) : "memory");
    do {
      asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(now) : "l"(scratch.arrivals) : "memory");
    } while (now < before - before % blocks + blocks);
  }
  __syncthreads();
}

// lltm-bench reads the declarations below from the file's text: write them outside any #if.

// The version of this contract that the file is written against.
#define LLTM_CONTRACT(version) static_assert(version <= LLTM_CONTRACT_VERSION, "this lltm.h is too old")

// A tunable constant: its name, its default, then any other values worth trying.
#define LLTM_PARAM(name, value, ...) constexpr int name = value

// A condition on the parameters.
#define LLTM_REQUIRE(condition) static_assert(condition, #condition)

// A constant that kernels and launches both see. It may use parameters and earlier constants.
#define LLTM_CONSTANT(name, ...)                       \
  namespace lltm_geometry {                            \
  [[maybe_unused]] constexpr int name = (__VA_ARGS__); \
  }                                                    \
  using lltm_geometry::name

// A name for an expression, for the launches after it. Kernels do not see it.
#define LLTM_SIZE(name, ...) static_assert(true, #name)

// One launch of `template <typename T> __device__ void kernel(const LltmForward<T>&)`, or of the
// same for LltmBackward. A pass runs its launches in the order written:
//
//   LLTM_FORWARD(kernel, [types(f32, f64, f16, bf16),] block(x[, y[, z]]), grid(x[, y[, z]])
//                [, shared(bytes)] [, workspace(bytes)] [, when(condition)] [, cooperative or cluster(x)]);
//
// Without `types` it has f32 and f64. Sizes are C integer expressions with ceil_div, min and max.
// `block` may use parameters and constants. The others may also use batch, features, state, steps, element_bytes;
// the device's architecture (90 for sm_90), multiprocessors and shared_limit (bytes for a block);
// and, as 0 or 1, tf32, wants_input, wants_weights, wants_bias and wants_old_h. An empty grid is not
// launched. A file with no backward launch is forward only.
#define LLTM_FORWARD(kernel, first, ...) LLTM_LAUNCH(kernel, LltmForward, LLTM_FIRST_##first, __VA_ARGS__, )
#define LLTM_BACKWARD(kernel, first, ...) LLTM_LAUNCH(kernel, LltmBackward, LLTM_FIRST_##first, __VA_ARGS__, )

// The gates alone, for a pass that none of the launches above applies to. cuBLAS does the products:
// forward finds each row's whole gates as its bias, and backward writes d_gates and d_old_cell.
// In a version 3 file, backward also writes d_bias, and copies [old_h, input] to `joined`, where those
// are not null. wants_weights then says whether `joined` is wanted.
#define LLTM_GATES_FORWARD LLTM_FORWARD
#define LLTM_GATES_BACKWARD LLTM_BACKWARD

// A whole sequence in one launch. These are alternatives: the first that applies, fits the device
// and is not refused runs. With none, the sequence runs by steps.
#define LLTM_SEQUENCE_FORWARD(kernel, first, ...) \
  LLTM_LAUNCH(kernel, LltmSequenceForward, LLTM_FIRST_##first, __VA_ARGS__, )
#define LLTM_SEQUENCE_BACKWARD(kernel, first, ...) \
  LLTM_LAUNCH(kernel, LltmSequenceBackward, LLTM_FIRST_##first, __VA_ARGS__, )

#define LLTM_FIRST_types(...) (__VA_ARGS__)
#define LLTM_FIRST_block(...) (f32, f64), block(__VA_ARGS__)
#define LLTM_THREADS_block(...) lltm_geometry::threads(__VA_ARGS__)
#define LLTM_UNWRAP(...) __VA_ARGS__
#define LLTM_CALL(macro, ...) macro(__VA_ARGS__)
#define LLTM_LAUNCH(...) LLTM_LAUNCH_EXPANDED(__VA_ARGS__)
#define LLTM_LAUNCH_EXPANDED(kernel, Arguments, types, block, ...)                \
  namespace lltm_geometry {                                                       \
  constexpr int kernel##_threads = LLTM_THREADS_##block;                          \
  }                                                                               \
  LLTM_CALL(LLTM_ENTRIES, kernel, Arguments, LLTM_UNWRAP types, no, no, no, no)   \
  static_assert(lltm_geometry::kernel##_threads <= 1024, "a block has at most 1024 threads")
#define LLTM_ENTRIES(kernel, Arguments, a, b, c, d, ...) \
  LLTM_IN_##a(kernel, Arguments) LLTM_IN_##b(kernel, Arguments) LLTM_IN_##c(kernel, Arguments) LLTM_IN_##d(kernel, Arguments)
#define LLTM_IN_no(kernel, Arguments)
#define LLTM_IN_f32(kernel, Arguments) LLTM_TYPED(kernel, _f32, float, Arguments)
#define LLTM_IN_f64(kernel, Arguments) LLTM_TYPED(kernel, _f64, double, Arguments)
#define LLTM_IN_f16(kernel, Arguments) LLTM_TYPED(kernel, _f16, lltm_f16, Arguments)
#define LLTM_IN_bf16(kernel, Arguments) LLTM_TYPED(kernel, _bf16, lltm_bf16, Arguments)
#define LLTM_TYPED(kernel, suffix, T, Arguments)                                                \
  extern "C" __global__ void LLTM_BOUNDS_##Arguments(lltm_geometry::kernel##_threads) kernel##suffix( \
      const Arguments<T> arguments) {                                                           \
    kernel<T>(arguments);                                                                       \
  }
#define LLTM_BOUNDS_LltmForward(threads) __launch_bounds__(threads)
#define LLTM_BOUNDS_LltmBackward(threads) __launch_bounds__(threads)
// A sequence's block may have all of its multiprocessor's registers.
#define LLTM_BOUNDS_LltmSequenceForward(threads) __launch_bounds__(threads, 1)
#define LLTM_BOUNDS_LltmSequenceBackward(threads) __launch_bounds__(threads, 1)

namespace lltm_geometry {
constexpr int threads(int x, int y = 1, int z = 1) { return x * y * z; }
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int min(int a, int b) { return a < b ? a : b; }
constexpr int max(int a, int b) { return a < b ? b : a; }
}  // namespace lltm_geometry

#endif
#endif

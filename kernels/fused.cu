// The LLTM cell in one launch forward and two backward, for shapes that are bound by latency.
// Work is cut finely so that a small batch still reaches every multiprocessor. Every sum has a
// fixed order, so results repeat exactly. Grids use x alone, since y and z stop at 65,535.
#include "lltm.h"

LLTM_CONTRACT(1);

#include "gates.cuh"

LLTM_PARAM(FORWARD_THREADS, 32, 64, 128, 256);
LLTM_PARAM(FORWARD_LANES, 32, 8, 16);  // Threads that share one dot product.
LLTM_PARAM(FORWARD_ROWS, 4, 1, 2, 8);  // Batch rows that share one read of the weights.
LLTM_PARAM(FORWARD_UNROLL, 2, 1, 4);
LLTM_PARAM(BACKWARD_PACKS, 4, 8, 16);        // A block's width in 16-byte packs, for d_old_h and d_input.
LLTM_PARAM(BACKWARD_SLICES, 32, 8, 16, 64);  // Threads that share one of their sums.
LLTM_PARAM(BACKWARD_ROWS, 2, 1, 4);          // Output rows that share one read.
LLTM_PARAM(BACKWARD_UNROLL, 4, 1, 2, 8);

LLTM_REQUIRE(FORWARD_THREADS % 32 == 0 && 32 % FORWARD_LANES == 0 && FORWARD_ROWS <= FORWARD_LANES);
LLTM_REQUIRE(BACKWARD_PACKS * BACKWARD_SLICES <= 1024 && BACKWARD_ROWS <= BACKWARD_SLICES);

// 16 bytes, the widest load that a thread has.
template <typename T>
struct alignas(16) Pack {
  static constexpr int SIZE = 16 / sizeof(T);
  T value[SIZE];
};

// With ALIGNED, every pack is whole and on a 16-byte boundary. Without, it is `count` scalars and then zeros.
template <bool ALIGNED, typename T>
__device__ __forceinline__ Pack<T> load_pack(const T* source, int count) {
  if (ALIGNED) return *reinterpret_cast<const Pack<T>*>(source);
  Pack<T> pack;
#pragma unroll
  for (int n = 0; n < Pack<T>::SIZE; ++n) pack.value[n] = n < count ? source[n] : T(0);
  return pack;
}

template <bool ALIGNED, typename T>
__device__ __forceinline__ void store_pack(T* target, int count, const Pack<T>& pack) {
  if (ALIGNED) {
    *reinterpret_cast<Pack<T>*>(target) = pack;
    return;
  }
#pragma unroll
  for (int n = 0; n < Pack<T>::SIZE; ++n) {
    if (n < count) target[n] = pack.value[n];
  }
}

template <typename T>
__device__ __forceinline__ void add_scaled(Pack<T>& sum, T factor, const Pack<T>& pack) {
#pragma unroll
  for (int n = 0; n < Pack<T>::SIZE; ++n) sum.value[n] += factor * pack.value[n];
}

template <typename T, typename... Pointers>
__device__ __forceinline__ bool packs_are_aligned(int features, int state, Pointers... pointers) {
  return (features | state) % Pack<T>::SIZE == 0 && (reinterpret_cast<size_t>(pointers) | ...) % 16 == 0;
}

__device__ __forceinline__ int divide_up(int a, int b) { return (a + b - 1) / b; }

// A row of [old_h, input] is cut into packs, none of which straddles the two. No joined copy is made.
template <typename T>
struct PackPlace {
  bool in_state;
  int width;          // Of the tensor that it lies in.
  int offset;         // Its first column there.
  int count;          // Columns from there to the end of the row.
  int weight_column;  // Its first column in the weights.

  __device__ static int packs_in_row(int features, int state) {
    return divide_up(state, Pack<T>::SIZE) + divide_up(features, Pack<T>::SIZE);
  }

  __device__ PackPlace(int pack, int features, int state) {
    const int state_packs = divide_up(state, Pack<T>::SIZE);
    in_state = pack < state_packs;
    width = in_state ? state : features;
    offset = (in_state ? pack : pack - state_packs) * Pack<T>::SIZE;
    count = width - offset;
    weight_column = in_state ? offset : state + offset;
  }
};

// FORWARD_LANES neighbouring threads take one state column of FORWARD_ROWS rows. They read the
// three rows of weights side by side, so loads coalesce, and need no shared memory or barrier.
template <bool ALIGNED, typename T>
__device__ __forceinline__ void forward_tile(const LltmForward<T>& a) {
  constexpr int COLUMNS = FORWARD_THREADS / FORWARD_LANES;
  const int column_blocks = divide_up(a.state, COLUMNS);
  const int lane = threadIdx.x % FORWARD_LANES;
  const int column = blockIdx.x % column_blocks * COLUMNS + threadIdx.x / FORWARD_LANES;
  const int first_row = blockIdx.x / column_blocks * FORWARD_ROWS;
  const long long depth = a.state + a.features;
  // Threads past the last column add nothing, but stay for the shuffles.
  const int packs = column < a.state ? PackPlace<T>::packs_in_row(a.features, a.state) : 0;

  T sum[FORWARD_ROWS][3] = {};
#pragma unroll FORWARD_UNROLL
  for (int pack = lane; pack < packs; pack += FORWARD_LANES) {
    const PackPlace<T> place(pack, a.features, a.state);
    const T* source = (place.in_state ? a.old_h : a.input) + place.offset;
    Pack<T> weights[3];
#pragma unroll
    for (int gate = 0; gate < 3; ++gate) {
      const T* weight_row = a.weights + (gate * a.state + column) * depth;
      weights[gate] = load_pack<ALIGNED>(weight_row + place.weight_column, place.count);
    }
#pragma unroll
    for (int r = 0; r < FORWARD_ROWS; ++r) {
      // Rows past the end repeat the last one: a branch would keep the loads from overlapping.
      const long long row = min(first_row + r, a.batch - 1);
      const Pack<T> x = load_pack<ALIGNED>(source + row * place.width, place.count);
#pragma unroll
      for (int gate = 0; gate < 3; ++gate) {
#pragma unroll
        for (int n = 0; n < Pack<T>::SIZE; ++n) sum[r][gate] += x.value[n] * weights[gate].value[n];
      }
    }
  }

  // Lane r keeps row r. Indexing `sum` by the lane would move it from registers to local memory.
  T own[3] = {};
#pragma unroll
  for (int r = 0; r < FORWARD_ROWS; ++r) {
#pragma unroll
    for (int gate = 0; gate < 3; ++gate) {
      T total = sum[r][gate];
#pragma unroll
      for (int step = FORWARD_LANES / 2; step > 0; step /= 2) total += __shfl_xor_sync(0xffffffff, total, step);
      if (lane == r) own[gate] = total;
    }
  }
  if (lane < FORWARD_ROWS && first_row + lane < a.batch && column < a.state) {
    apply_gates(a, first_row + lane, column, own[0], own[1], own[2]);
  }
}

template <typename T>
__device__ void forward_fused(const LltmForward<T>& a) {
  if (packs_are_aligned<T>(a.features, a.state, a.input, a.weights, a.old_h)) {
    forward_tile<true>(a);
  } else {
    forward_tile<false>(a);
  }
}

LLTM_FORWARD(forward_fused, block(FORWARD_THREADS),
             grid(ceil_div(state, FORWARD_THREADS / FORWARD_LANES) * ceil_div(batch, FORWARD_ROWS)));

// [d_old_h, d_input] = d_gates * weights. The sum over 3S is long and the output small, so
// BACKWARD_SLICES threads each take a share of it and meet in shared memory.
template <bool ALIGNED, typename T>
__device__ __forceinline__ void backward_inputs(const LltmBackward<T>& a, int first_pack, int first_row,
                                                Pack<T> (*partial)[BACKWARD_SLICES][BACKWARD_PACKS]) {
  const int lane = threadIdx.x % BACKWARD_PACKS, slice = threadIdx.x / BACKWARD_PACKS;
  const PackPlace<T> place(first_pack + lane, a.features, a.state);
  T* target = place.in_state ? a.d_old_h : a.d_input;
  const bool wanted = target && place.count > 0;
  const long long depth = a.state + a.features;
  const int gates = 3 * a.state;

  Pack<T> sum[BACKWARD_ROWS] = {};
  if (wanted) {
#pragma unroll BACKWARD_UNROLL
    for (int gate = slice; gate < gates; gate += BACKWARD_SLICES) {
      const Pack<T> weights = load_pack<ALIGNED>(a.weights + gate * depth + place.weight_column, place.count);
#pragma unroll
      for (int r = 0; r < BACKWARD_ROWS; ++r) {
        const long long row = min(first_row + r, a.batch - 1);
        add_scaled(sum[r], a.d_gates[row * gates + gate], weights);
      }
    }
  }
#pragma unroll
  for (int r = 0; r < BACKWARD_ROWS; ++r) partial[r][slice][lane] = sum[r];
  __syncthreads();

  // Slice r finishes row r.
  const long long row = first_row + slice;
  if (wanted && slice < BACKWARD_ROWS && row < a.batch) {
    Pack<T> total = {};
#pragma unroll 8
    for (int other = 0; other < BACKWARD_SLICES; ++other) add_scaled(total, T(1), partial[slice][other][lane]);
    store_pack<ALIGNED>(target + row * place.width + place.offset, place.count, total);
  }
}

// d_weights = d_gates^T * [old_h, input]. The sum over B is short and the output large, so one
// thread takes one pack of BACKWARD_ROWS rows. A row's first pack also writes d_bias.
template <bool ALIGNED, typename T>
__device__ __forceinline__ void backward_parameters(const LltmBackward<T>& a, long long tile) {
  const int packs = a.d_weights ? PackPlace<T>::packs_in_row(a.features, a.state) : 1;
  const long long first_gate = tile / packs * BACKWARD_ROWS;
  const long long gates = 3 * a.state, depth = a.state + a.features;
  if (first_gate >= gates) return;
  const PackPlace<T> place(tile % packs, a.features, a.state);
  const T* source = (place.in_state ? a.old_h : a.input) + place.offset;

  Pack<T> sum[BACKWARD_ROWS] = {};
  T bias_sum[BACKWARD_ROWS] = {};
#pragma unroll BACKWARD_UNROLL
  for (long long row = 0; row < a.batch; ++row) {
    const Pack<T> x = load_pack<ALIGNED>(source + row * place.width, place.count);
#pragma unroll
    for (int r = 0; r < BACKWARD_ROWS; ++r) {
      const T d_gate = a.d_gates[row * gates + min(first_gate + r, gates - 1)];
      add_scaled(sum[r], d_gate, x);
      bias_sum[r] += d_gate;
    }
  }
#pragma unroll
  for (int r = 0; r < BACKWARD_ROWS; ++r) {
    const long long gate = first_gate + r;
    if (gate >= gates) break;
    if (a.d_weights) store_pack<ALIGNED>(a.d_weights + gate * depth + place.weight_column, place.count, sum[r]);
    if (a.d_bias && place.weight_column == 0) a.d_bias[gate] = bias_sum[r];
  }
}

// Both products in one launch: the first blocks take the inputs' gradients, the rest the parameters'.
template <bool ALIGNED, typename T>
__device__ __forceinline__ void backward_tile(const LltmBackward<T>& a,
                                              Pack<T> (*partial)[BACKWARD_SLICES][BACKWARD_PACKS]) {
  const unsigned across = divide_up(PackPlace<T>::packs_in_row(a.features, a.state), BACKWARD_PACKS);
  const unsigned input_blocks = a.d_old_h || a.d_input ? across * divide_up(a.batch, BACKWARD_ROWS) : 0;
  if (blockIdx.x < input_blocks) {
    backward_inputs<ALIGNED>(a, blockIdx.x % across * BACKWARD_PACKS, blockIdx.x / across * BACKWARD_ROWS, partial);
  } else {
    backward_parameters<ALIGNED>(a, (long long)(blockIdx.x - input_blocks) * blockDim.x + threadIdx.x);
  }
}

template <typename T>
__device__ void backward_products(const LltmBackward<T>& a) {
  __shared__ Pack<T> partial[BACKWARD_ROWS][BACKWARD_SLICES][BACKWARD_PACKS];
  if (packs_are_aligned<T>(a.features, a.state, a.input, a.weights, a.old_h, a.d_input, a.d_weights, a.d_old_h)) {
    backward_tile<true>(a, partial);
  } else {
    backward_tile<false>(a, partial);
  }
}

LLTM_BACKWARD(backward_products, block(BACKWARD_PACKS * BACKWARD_SLICES),
              grid((wants_old_h || wants_input) * ceil_div(batch, BACKWARD_ROWS) *
                       ceil_div(ceil_div(state * element_bytes, 16) + ceil_div(features * element_bytes, 16),
                                BACKWARD_PACKS) +
                   ceil_div((wants_weights ? ceil_div(state * element_bytes, 16) + ceil_div(features * element_bytes, 16)
                                           : wants_bias) * ceil_div(3 * state, BACKWARD_ROWS),
                            BACKWARD_PACKS * BACKWARD_SLICES)));

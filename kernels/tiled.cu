// Tiled: one launch for each pass, in f32 and f64, for shapes that are bound by latency. Over `gates`
// it gains four launches; over `naive`, coalesced 16-byte loads that several rows share.
// Work is cut finely so that a small batch still reaches every multiprocessor. Every sum has a
// fixed order, so results repeat exactly. Grids use x alone, since y and z stop at 65,535.
#include "lltm.h"

LLTM_CONTRACT(3);

#include "gates.cuh"
#include "pack.cuh"

LLTM_PARAM(FORWARD_THREADS, 32, 64, 128, 256);
LLTM_PARAM(FORWARD_LANES, 8, 16, 32);  // Threads that share one dot product.
LLTM_PARAM(FORWARD_ROWS, 4, 1, 2, 8);  // Batch rows that share one read of the weights.
LLTM_PARAM(FORWARD_UNROLL, 4, 1, 2);
LLTM_PARAM(BACKWARD_PACKS, 4, 8, 16);        // A block's width in 16-byte packs, for d_old_h and d_input.
LLTM_PARAM(BACKWARD_SLICES, 32, 8, 16, 64);  // Threads that share one of their sums.
LLTM_PARAM(BACKWARD_ROWS, 2, 1, 4);          // Their rows that share one read of the weights.
LLTM_PARAM(BACKWARD_UNROLL, 4, 1, 2, 8);

LLTM_REQUIRE(FORWARD_THREADS % 32 == 0 && 32 % FORWARD_LANES == 0 && FORWARD_ROWS <= FORWARD_LANES);
LLTM_REQUIRE(BACKWARD_PACKS * BACKWARD_SLICES <= 1024 && BACKWARD_ROWS <= BACKWARD_SLICES);

template <typename T>
using PackPlace = Piece<Pack<T>::SIZE>;

template <bool ALIGNED, typename T>
__device__ __forceinline__ void store_pack(T* target, int count, const Pack<T>& pack) {
  if (ALIGNED) {
    *reinterpret_cast<Pack<T>*>(target) = pack;
  } else {
#pragma unroll
    for (int n = 0; n < Pack<T>::SIZE; ++n) {
      if (n < count) target[n] = pack.word[n];
    }
  }
}

template <typename T>
__device__ __forceinline__ void add_scaled(Pack<T>& sum, T factor, const Pack<T>& pack) {
#pragma unroll
  for (int n = 0; n < Pack<T>::SIZE; ++n) sum.word[n] += factor * pack.word[n];
}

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
  const int packs = column < a.state ? PackPlace<T>::in_row(a.features, a.state) : 0;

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
        for (int n = 0; n < Pack<T>::SIZE; ++n) sum[r][gate] += x.word[n] * weights[gate].word[n];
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
    finish_forward(a, first_row + lane, column, own);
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

// Each backward block derives the gates' gradients that it needs, which costs less than a launch of their own.
LLTM_CONSTANT(BACKWARD_THREADS, BACKWARD_PACKS * BACKWARD_SLICES);
// A block of d_weights. Eight columns of slopes fill a sector.
LLTM_CONSTANT(TILE_COLUMNS, BACKWARD_THREADS < 8 ? 1 : 8);
LLTM_CONSTANT(TILE_PACKS, BACKWARD_THREADS / TILE_COLUMNS);
// The state columns whose gradients a block of d_old_h holds at a time.
constexpr int CHUNK = BACKWARD_THREADS < 128 ? BACKWARD_THREADS : 128;

template <typename T>
union BackwardShared {
  T d_gates_of_rows[3][BACKWARD_ROWS][CHUNK];
  // One more slice puts the rows in different banks.
  Pack<T> partial[BACKWARD_ROWS][BACKWARD_SLICES + 1][BACKWARD_PACKS];
  Derivatives<T> of_columns[TILE_PACKS][TILE_COLUMNS];
};

// [d_old_h, d_input] = d_gates * weights. The sum over 3S is long and the output small, so
// BACKWARD_SLICES threads each take a share of it and meet in shared memory.
// The first block of a row also writes d_gates and d_old_cell.
template <bool ALIGNED, typename T>
__device__ __forceinline__ void backward_inputs(const LltmBackward<T>& a, int first_pack, int first_row,
                                                BackwardShared<T>& shared) {
  const int lane = threadIdx.x % BACKWARD_PACKS, slice = threadIdx.x / BACKWARD_PACKS;
  const PackPlace<T> place(first_pack + lane, a.features, a.state);
  const bool is_wanted = (place.in_state ? a.d_old_h : a.d_input) && place.count > 0;
  const long long depth = a.state + a.features;

  Pack<T> sum[BACKWARD_ROWS] = {};
  for (int first_column = 0; first_column < a.state; first_column += CHUNK) {
    const int columns = min(CHUNK, a.state - first_column), column = first_column + threadIdx.x;
    if (threadIdx.x < columns) {
      Derivatives<T> d[BACKWARD_ROWS];
#pragma unroll
      for (int r = 0; r < BACKWARD_ROWS; ++r) d[r] = derivatives(a, min(first_row + r, a.batch - 1), column);
#pragma unroll
      for (int r = 0; r < BACKWARD_ROWS; ++r) {
#pragma unroll
        for (int gate = 0; gate < 3; ++gate) shared.d_gates_of_rows[gate][r][threadIdx.x] = d[r].gate[gate];
        if (first_pack == 0 && first_row + r < a.batch) store_derivatives(a, first_row + r, column, d[r]);
      }
    }
    __syncthreads();
#pragma unroll BACKWARD_UNROLL
    for (int own = slice; own < (is_wanted ? columns : 0); own += BACKWARD_SLICES) {
#pragma unroll
      for (int gate = 0; gate < 3; ++gate) {
        const T* weight_row = a.weights + (gate * a.state + first_column + own) * depth;
        const Pack<T> weights = load_pack<ALIGNED>(weight_row + place.weight_column, place.count);
#pragma unroll
        for (int r = 0; r < BACKWARD_ROWS; ++r) add_scaled(sum[r], shared.d_gates_of_rows[gate][r][own], weights);
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int r = 0; r < BACKWARD_ROWS; ++r) shared.partial[r][slice][lane] = sum[r];
  __syncthreads();

  // A thread finishes one element.
  constexpr int WIDTH = BACKWARD_PACKS * Pack<T>::SIZE;
  for (int element = threadIdx.x; element < BACKWARD_ROWS * WIDTH; element += BACKWARD_THREADS) {
    const int r = element / WIDTH, pack = element % WIDTH / Pack<T>::SIZE, n = element % Pack<T>::SIZE;
    const PackPlace<T> own(first_pack + pack, a.features, a.state);
    const long long row = first_row + r;
    T* target = own.in_state ? a.d_old_h : a.d_input;
    T total = 0;
#pragma unroll
    for (int other = 0; other < BACKWARD_SLICES; ++other) total += shared.partial[r][other][pack].word[n];
    if (target && n < own.count && row < a.batch) target[row * own.width + own.offset + n] = total;
  }
}

// d_weights = d_gates^T * [old_h, input]. The sum over B is short and the output large, so one
// thread takes one pack of a state column's three gates. A row's first pack also writes d_bias.
template <bool ALIGNED, typename T>
__device__ __forceinline__ void backward_parameters(const LltmBackward<T>& a, int first_pack, int first_column,
                                                    BackwardShared<T>& shared) {
  const int own_column = threadIdx.x / TILE_PACKS, column = first_column + own_column;
  const PackPlace<T> place(first_pack + threadIdx.x % TILE_PACKS, a.features, a.state);
  const bool has_work = own_column < TILE_COLUMNS && column < a.state && place.count > 0;
  const T* source = (place.in_state ? a.old_h : a.input) + place.offset;

  Pack<T> sum[3] = {};
  T bias_sum[3] = {};
  for (long long first_row = 0; first_row < a.batch; first_row += TILE_PACKS) {
    const int rows = min(TILE_PACKS, int(a.batch - first_row));
    const int staged_row = threadIdx.x / TILE_COLUMNS, staged_column = threadIdx.x % TILE_COLUMNS;
    if (staged_row < rows && first_column + staged_column < a.state) {
      shared.of_columns[staged_row][staged_column] = derivatives(a, first_row + staged_row, first_column + staged_column);
    }
    __syncthreads();
#pragma unroll BACKWARD_UNROLL
    for (int r = 0; r < (has_work ? rows : 0); ++r) {
      const Pack<T> x = load_pack<ALIGNED>(source + (first_row + r) * place.width, place.count);
      const Derivatives<T> d = shared.of_columns[r][own_column];
#pragma unroll
      for (int gate = 0; gate < 3; ++gate) {
        add_scaled(sum[gate], d.gate[gate], x);
        bias_sum[gate] += d.gate[gate];
      }
    }
    __syncthreads();
  }
  if (!has_work) return;
#pragma unroll
  for (int gate = 0; gate < 3; ++gate) {
    const long long weight_row = gate * a.state + column, depth = a.state + a.features;
    if (a.d_weights) store_pack<ALIGNED>(a.d_weights + weight_row * depth + place.weight_column, place.count, sum[gate]);
    if (a.d_bias && place.weight_column == 0) a.d_bias[weight_row] = bias_sum[gate];
  }
}

// The first blocks take the inputs' gradients, and the rest the parameters'.
template <bool ALIGNED, typename T>
__device__ __forceinline__ void backward_tile(const LltmBackward<T>& a, BackwardShared<T>& shared) {
  const int packs = PackPlace<T>::in_row(a.features, a.state);
  const unsigned across = a.d_old_h || a.d_input ? divide_up(packs, BACKWARD_PACKS) : 1;
  const unsigned input_blocks = across * divide_up(a.batch, BACKWARD_ROWS);
  if (blockIdx.x < input_blocks) {
    backward_inputs<ALIGNED>(a, blockIdx.x % across * BACKWARD_PACKS, blockIdx.x / across * BACKWARD_ROWS, shared);
  } else {
    const unsigned tile = blockIdx.x - input_blocks, down = divide_up(a.state, TILE_COLUMNS);
    backward_parameters<ALIGNED>(a, tile / down * TILE_PACKS, tile % down * TILE_COLUMNS, shared);
  }
}

template <typename T>
__device__ void backward_fused(const LltmBackward<T>& a) {
  __shared__ BackwardShared<T> shared;
  if (packs_are_aligned<T>(a.features, a.state, a.input, a.weights, a.old_h, a.d_weights)) {
    backward_tile<true>(a, shared);
  } else {
    backward_tile<false>(a, shared);
  }
}

LLTM_SIZE(packs, ceil_div(state * element_bytes, 16) + ceil_div(features * element_bytes, 16));
LLTM_SIZE(input_blocks, (wants_old_h || wants_input ? ceil_div(packs, BACKWARD_PACKS) : 1) * ceil_div(batch, BACKWARD_ROWS));
LLTM_SIZE(parameter_blocks, (wants_weights ? ceil_div(packs, TILE_PACKS) : wants_bias) * ceil_div(state, TILE_COLUMNS));
LLTM_BACKWARD(backward_fused, block(BACKWARD_THREADS), grid(input_blocks + parameter_blocks));

// Tensor cores: one launch for each pass, in f16 and bf16. Over `tiled` it gains half the bytes, and
// 2,048 multiply-adds for each instruction in place of 32. Sums and gate maths stay in float.
#include "lltm.h"

LLTM_CONTRACT(3);

#include "gates.cuh"
#include "pack.cuh"
#include "mma.cuh"

// A block's tile is one fragment, D[16, 8], with a thread for each element. Its warps share the sum.
LLTM_CONSTANT(WARPS, 4);

// Each warp's part of a tile. The 33rd column spreads a lane's four sums over the banks.
struct PartialTile {
  float sums[WARPS][4][33];

  __device__ void store(const float (&d)[4]) {
#pragma unroll
    for (int n = 0; n < 4; ++n) sums[threadIdx.x / 32][n][threadIdx.x % 32] = d[n];
  }

  __device__ float total(int m, int n) const {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) sum += sums[warp][m / 8 * 2 + n % 2][m % 8 * 4 + n / 2];
    return sum;
  }
};

// A is 16 state columns of one gate's weights, and B is 8 rows of [old_h, input].
template <bool ALIGNED, typename T>
__device__ __forceinline__ void forward_products(const LltmForward<T>& a, int first_row, int first_column, float (&d)[3][4]) {
  const long long depth = a.state + a.features, row = first_row + lane_group();
  const int column = first_column + lane_group(), skipped = lane_place() * Pack<T>::SIZE;
#pragma unroll 2
  for (int index = threadIdx.x / 32; index < Piece<32>::in_row(a.features, a.state); index += WARPS) {
    const Piece<32> piece(index, a.features, a.state);
    const int count = piece.count - skipped;
    const T* source = (piece.in_state ? a.old_h : a.input) + row * piece.width + piece.offset + skipped;
    const Pack<T> x = load_pack_or_zeros<ALIGNED>(source, row < a.batch ? count : 0);
    Pack<T> top[3], bottom[3];
#pragma unroll
    for (int gate = 0; gate < 3; ++gate) {
      const T* weights = a.weights + (gate * a.state + column) * depth + piece.weight_column + skipped;
      top[gate] = load_pack_or_zeros<ALIGNED>(weights, column < a.state ? count : 0);
      bottom[gate] = load_pack_or_zeros<ALIGNED>(weights + 8 * depth, column + 8 < a.state ? count : 0);
    }
#pragma unroll
    for (int gate = 0; gate < 3; ++gate) mma_packs(d[gate], top[gate], bottom[gate], x);
  }
}

template <typename T>
__device__ void forward_mma(const LltmForward<T>& a) {
  __shared__ PartialTile partial[3];
  const unsigned across = divide_up(a.state, 16);
  const int first_row = blockIdx.x / across * 8, first_column = blockIdx.x % across * 16;
  float d[3][4] = {};
  if (packs_are_aligned<T>(a.features, a.state, a.input, a.weights, a.old_h)) {
    forward_products<true>(a, first_row, first_column, d);
  } else {
    forward_products<false>(a, first_row, first_column, d);
  }
#pragma unroll
  for (int gate = 0; gate < 3; ++gate) partial[gate].store(d[gate]);
  __syncthreads();
  const int m = threadIdx.x % 16, n = threadIdx.x / 16;
  if (first_row + n < a.batch && first_column + m < a.state) {
    finish_forward(a, first_row + n, first_column + m, {partial[0].total(m, n), partial[1].total(m, n), partial[2].total(m, n)});
  }
}

LLTM_FORWARD(forward_mma, types(f16, bf16), block(32 * WARPS), grid(ceil_div(state, 16) * ceil_div(batch, 8)));

// In both backward products, k runs down the rows of A's matrix. These are a lane's four values of k.
__device__ __forceinline__ int own_k(int index) { return 2 * lane_place() + index % 2 + index / 2 * 8; }

// The transpose of a matrix's corner of up to 16 by 16, with zeros beyond. A lane reads neighbouring
// columns, so A's row g is column 2g, and its row g + 8 is column 2g + 1.
template <bool ALIGNED, typename T>
__device__ __forceinline__ FragmentA load_transposed(const T* corner, long long stride, int rows, int columns) {
  const int column = 2 * lane_group();
  unsigned pair[4] = {};
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    if (own_k(index) >= rows || column >= columns) continue;
    const T* source = corner + own_k(index) * stride + column;
    pair[index] = ALIGNED ? *reinterpret_cast<const unsigned*>(source)
                          : source[0].bits | (column + 1 < columns ? unsigned(source[1].bits) << 16 : 0u);
  }
  constexpr unsigned FIRSTS = 0x5410, SECONDS = 0x7632;
  return {__byte_perm(pair[0], pair[1], FIRSTS), __byte_perm(pair[0], pair[1], SECONDS),
          __byte_perm(pair[2], pair[3], FIRSTS), __byte_perm(pair[2], pair[3], SECONDS)};
}

// B is the gates' gradients, and each lane derives the four elements that it holds.
template <typename T>
__device__ __forceinline__ FragmentB fragment_of(const Derivatives<float> (&d)[4], int gate) {
  const auto pair = [&](int first) { return T(d[first].gate[gate]).bits | unsigned(T(d[first + 1].gate[gate]).bits) << 16; };
  return {pair(0), pair(2)};
}

// [d_old_h, d_input] = d_gates * weights, for 16 columns of 8 rows. The first block of a row also
// writes d_gates and d_old_cell.
template <bool ALIGNED, typename T>
__device__ __forceinline__ void backward_inputs(const LltmBackward<T>& a, int tile, int first_row, PartialTile& partial) {
  const Piece<16> piece(tile, a.features, a.state);
  const long long depth = a.state + a.features, row = first_row + lane_group();
  float sums[4] = {};
  for (int first = threadIdx.x / 32 * 16; first < a.state; first += WARPS * 16) {
    FragmentA weights[3];
#pragma unroll
    for (int gate = 0; gate < 3; ++gate) {
      const T* corner = a.weights + (gate * a.state + first) * depth + piece.weight_column;
      weights[gate] = load_transposed<ALIGNED>(corner, depth, a.state - first, piece.count);
    }
    Derivatives<float> d[4] = {};
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      if (row < a.batch && first + own_k(index) < a.state) d[index] = derivatives(a, row, first + own_k(index));
    }
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      if (tile == 0 && row < a.batch && first + own_k(index) < a.state) store_derivatives(a, row, first + own_k(index), d[index]);
    }
#pragma unroll
    for (int gate = 0; gate < 3; ++gate) mma(T(), sums, weights[gate], fragment_of<T>(d, gate));
  }
  partial.store(sums);
  __syncthreads();
  const int column = threadIdx.x % 16, n = threadIdx.x / 16;
  T* target = piece.in_state ? a.d_old_h : a.d_input;
  if (target && column < piece.count && first_row + n < a.batch) {
    target[(long long)(first_row + n) * piece.width + piece.offset + column] = partial.total(column / 2 + column % 2 * 8, n);
  }
}

// d_weights = d_gates^T * [old_h, input]: for one warp, 16 columns of the three gates of 8 state
// columns. The first warp of a row also writes d_bias.
template <bool ALIGNED, typename T>
__device__ __forceinline__ void backward_parameters(const LltmBackward<T>& a, int tile, int first_column) {
  const Piece<16> piece(tile, a.features, a.state);
  if (piece.count <= 0) return;
  const T* source = (piece.in_state ? a.old_h : a.input) + piece.offset;
  const int column = first_column + lane_group();
  float sums[3][4] = {}, bias_sums[3] = {};
  for (long long first = 0; first < a.batch; first += 16) {
    const FragmentA x = load_transposed<ALIGNED>(source + first * piece.width, piece.width, a.batch - first, piece.count);
    Derivatives<float> d[4] = {};
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      if (first + own_k(index) < a.batch && column < a.state) d[index] = derivatives(a, first + own_k(index), column);
    }
#pragma unroll
    for (int gate = 0; gate < 3; ++gate) {
      mma(T(), sums[gate], x, fragment_of<T>(d, gate));
      bias_sums[gate] += d[0].gate[gate] + d[1].gate[gate] + d[2].gate[gate] + d[3].gate[gate];
    }
  }
#pragma unroll
  for (int gate = 0; gate < 3; ++gate) {
    float total = bias_sums[gate] + __shfl_xor_sync(0xffffffff, bias_sums[gate], 1);
    total += __shfl_xor_sync(0xffffffff, total, 2);
    if (a.d_bias && tile == 0 && lane_place() == 0 && column < a.state) a.d_bias[gate * a.state + column] = total;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int state_column = first_column + 2 * lane_place() + n % 2, own = 2 * lane_group() + n / 2;
      const long long weight_row = gate * a.state + state_column;
      if (a.d_weights && state_column < a.state && own < piece.count) {
        a.d_weights[weight_row * (a.state + a.features) + piece.weight_column + own] = sums[gate][n];
      }
    }
  }
}

// The first blocks take the inputs' gradients, and the rest the parameters'.
template <bool ALIGNED, typename T>
__device__ __forceinline__ void backward_tile(const LltmBackward<T>& a, PartialTile& partial) {
  const unsigned across = a.d_old_h || a.d_input ? Piece<16>::in_row(a.features, a.state) : 1;
  const unsigned input_blocks = across * divide_up(a.batch, 8);
  if (blockIdx.x < input_blocks) {
    backward_inputs<ALIGNED>(a, blockIdx.x % across, blockIdx.x / across * 8, partial);
  } else {
    const unsigned block = blockIdx.x - input_blocks, down = divide_up(a.state, 8);
    backward_parameters<ALIGNED>(a, block / down * WARPS + threadIdx.x / 32, block % down * 8);
  }
}

template <typename T>
__device__ void backward_mma(const LltmBackward<T>& a) {
  __shared__ PartialTile partial;
  if (packs_are_aligned<T>(a.features, a.state, a.input, a.weights, a.old_h)) {
    backward_tile<true>(a, partial);
  } else {
    backward_tile<false>(a, partial);
  }
}

LLTM_SIZE(tiles, ceil_div(state, 16) + ceil_div(features, 16));
LLTM_BACKWARD(backward_mma, types(f16, bf16), block(32 * WARPS),
              grid((wants_old_h || wants_input ? tiles : 1) * ceil_div(batch, 8) +
                   (wants_weights ? ceil_div(tiles, WARPS) : wants_bias) * ceil_div(state, 8)));

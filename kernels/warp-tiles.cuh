// What one warp of across-blocks.cuh multiplies: TILE_ROWS rows of the operand by a few strips of the
// weights' columns. The sum over k is cut into chunks. A strip's chunk is [gate, column, pack] in shared memory.
//
// Forward has one operand, and a sum for each gate. Backward has an operand for each gate, and one sum.

LLTM_CONSTANT(TILE_ROWS, 8);
LLTM_CONSTANT(SCALAR_STRIP, 4);
LLTM_CONSTANT(SCALAR_STRIPS, 2);
LLTM_CONSTANT(SCALAR_CHUNK_PACKS, 8);
LLTM_CONSTANT(FRAGMENT_STRIP, 16);
LLTM_CONSTANT(FRAGMENT_CHUNK_PACKS, 4);

// A lane has 4 rows of one strip, or of two in f32's backward, and one pack of each chunk. Lanes 1 apart read the
// same weights, and lanes 2 apart the same operand, so that either load takes two wavefronts and not four.
// It takes its rows and columns in the order that sum_over_lanes needs.
template <int OPERANDS, int RESULTS, typename T>
struct ScalarTile {
  static constexpr int LANE_STRIPS = OPERANDS == 3 && sizeof(T) == 4 ? 2 : 1, STRIPS = SCALAR_STRIPS * LANE_STRIPS;
  static constexpr int STRIP = SCALAR_STRIP, CHUNK_PACKS = SCALAR_CHUNK_PACKS, LANE_PACKS = TILE_ROWS / 2, CHUNKS_AT_ONCE = 1;
  static constexpr int DEEP = LANE_STRIPS * RESULTS, SUMS = LANE_PACKS * STRIP * DEEP;
  T sums[SUMS] = {};  // [row, column, strip, result]

  __device__ static int strip(int own) { return own * SCALAR_STRIPS + threadIdx.x / 2 % 2; }
  __device__ static int pack() { return threadIdx.x % 32 / 4; }
  __device__ static int own_column() { return pack() % 2 * (STRIP / 2); }
  // Where a pack of an operand lies in its chunk.
  __device__ static int slot(int row, int pack) { return ((row ^ pack) / 2 * CHUNK_PACKS + pack) * 2 + row % 2; }
  __device__ static int first_slot() { return pack() * 2 + threadIdx.x % 2; }

  __device__ void add(const Pack<T>* const (&strips)[LANE_STRIPS], int start, const Pack<T> (&x)[OPERANDS][LANE_PACKS]) {
#pragma unroll
    for (int line = 0; line < 3 * STRIP * LANE_STRIPS; ++line) {
      const int own = line % LANE_STRIPS, column = line / LANE_STRIPS % STRIP, gate = line / LANE_STRIPS / STRIP;
      const Pack<T>* pair = strips[own] + (column / 2 * 2 ^ own_column()) * CHUNK_PACKS + pack();
      const Pack<T> weights = pair[start + (gate * STRIP + column % 2) * CHUNK_PACKS];
#pragma unroll
      for (int r = 0; r < LANE_PACKS; ++r) {
        add_product(sums[(r * STRIP + column) * DEEP + own * RESULTS + gate % RESULTS], weights, x[gate % OPERANDS][r]);
      }
    }
  }

  __device__ void store(T (&result)[RESULTS][TILE_ROWS * STRIPS * STRIP]) {
    sum_over_lanes<3>(sums);
    const int row = pack() / 2 * 2 + threadIdx.x % 2;
#pragma unroll
    for (int n = 0; n < SUMS / CHUNK_PACKS; ++n) {
      result[n % RESULTS][(row * STRIPS + strip(n % DEEP / RESULTS)) * STRIP + own_column() + n / DEEP] = sums[n];
    }
  }
};

// One tensor-core fragment for each gate.
template <int OPERANDS, int RESULTS, typename T>
struct FragmentTile {
  static constexpr int STRIP = FRAGMENT_STRIP, STRIPS = 1, LANE_STRIPS = 1, CHUNK_PACKS = FRAGMENT_CHUNK_PACKS;
  static constexpr int LANE_PACKS = 1, CHUNKS_AT_ONCE = 4;
  float d[3][4] = {};

  __device__ static int strip(int) { return 0; }
  __device__ static int slot(int row, int pack) { return row * CHUNK_PACKS + pack; }
  __device__ static int first_slot() { return threadIdx.x % 32; }

  __device__ void add(const Pack<T>* const (&strips)[LANE_STRIPS], int start, const Pack<T> (&x)[OPERANDS][LANE_PACKS]) {
#pragma unroll
    for (int gate = 0; gate < 3; ++gate) {
      const Pack<T>* own = strips[0] + start + gate * STRIP * CHUNK_PACKS + threadIdx.x % 32;
      const Pack<T> top = own[0], bottom = own[32];
      mma_packs(d[gate], top, bottom, x[gate % OPERANDS][0]);
    }
  }

  __device__ void store(float (&result)[RESULTS][TILE_ROWS * STRIP]) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int element = (2 * lane_place() + n % 2) * STRIP + lane_group() + n / 2 * 8;
#pragma unroll
      for (int gate = 0; gate < RESULTS; ++gate) result[gate][element] = RESULTS == 3 ? d[gate][n] : d[0][n] + d[1][n] + d[2][n];
    }
  }
};

template <int OPERANDS, int RESULTS, typename T, int BYTES = sizeof(T)>
struct WarpTile : ScalarTile<OPERANDS, RESULTS, T> {};
template <int OPERANDS, int RESULTS, typename T>
struct WarpTile<OPERANDS, RESULTS, T, 2> : FragmentTile<OPERANDS, RESULTS, T> {};

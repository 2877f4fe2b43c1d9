// Cooperative blocks each keep some columns of the recurrent weights in shared memory, and meet once
// a step. The grid's x divides the columns. Its y divides the batch, as far as there are
// multiprocessors to spare, since a block reads all of h for each of its rows.
//
// A warp takes a tile of 8 rows at a time. The cell state stays in the workspace, in the type of sums.

constexpr int GRID_WARPS = 8, TILE_ROWS = 8;

// Eight lanes share the sums of a column, and end with one row each.
template <typename T>
struct ScalarTile {
  static constexpr int COLUMNS = 4, ELEMENTS = 1, PADDING_BYTES = 16;

  __device__ static int row(int) { return threadIdx.x % 8; }
  __device__ static int column(int) { return threadIdx.x % 32 / 8; }

  // `weights` is [COLUMNS, 3, stride]. A gate's operand starts `gate_stride` after the last one's.
  template <Pass PASS, bool ALIGNED>
  __device__ static void multiply(const T* weights, int stride, const T* operand, int row_stride, int gate_stride,
                                  int rows, int state, T (&product)[ELEMENTS][3]) {
    const int lane = threadIdx.x % 8;
    T sums[TILE_ROWS][3] = {};
    // Backward has three times the loads in each turn, and no registers for more.
#pragma unroll(PASS == Pass::FORWARD ? 2 : 1)
    for (int k = lane * Pack<T>::SIZE; k < state; k += 8 * Pack<T>::SIZE) {
#pragma unroll
      for (int gate = 0; gate < 3; ++gate) {
        const Pack<T> own = load_pack<true>(weights + (column(0) * 3 + gate) * stride + k, 0);
#pragma unroll
        for (int r = 0; r < TILE_ROWS; ++r) {
          const Pack<T> x = load_pack<ALIGNED>(operand + min(r, rows - 1) * row_stride + gate * gate_stride + k, state - k);
#pragma unroll
          for (int n = 0; n < Pack<T>::SIZE; ++n) sums[r][gate] += own.word[n] * x.word[n];
        }
      }
    }
    // Each exchange halves the rows that a lane keeps: 7 shuffles for a gate, not 24.
#pragma unroll
    for (int gate = 0; gate < 3; ++gate) {
#pragma unroll
      for (int half = TILE_ROWS / 2; half > 0; half /= 2) {
#pragma unroll
        for (int r = 0; r < half; ++r) {
          const T lower = sums[r][gate], upper = sums[r + half][gate];
          sums[r][gate] = (lane & half ? upper : lower) + __shfl_xor_sync(0xffffffff, lane & half ? lower : upper, half);
        }
      }
      product[0][gate] = sums[0][gate];
    }
  }
};

// One tensor-core fragment for each gate.
template <typename T>
struct FragmentTile {
  static constexpr int COLUMNS = 16, ELEMENTS = 4, PADDING_BYTES = 64;

  __device__ static int row(int element) { return 2 * lane_place() + element % 2; }
  __device__ static int column(int element) { return lane_group() + element / 2 * 8; }

  template <Pass PASS, bool ALIGNED>
  __device__ static void multiply(const T* weights, int stride, const T* operand, int row_stride, int gate_stride,
                                  int rows, int state, float (&product)[ELEMENTS][3]) {
    operand += min(lane_group(), rows - 1) * row_stride;
    float d[3][4] = {};
#pragma unroll 4
    for (int first = 0; first < state; first += 32) {
      const int k = first + lane_place() * Pack<T>::SIZE;
      Pack<T> x[3];
#pragma unroll
      for (int gate = 0; gate < 3; ++gate) x[gate] = load_pack_or_zeros<ALIGNED>(operand + gate * gate_stride + k, state - k);
#pragma unroll
      for (int gate = 0; gate < 3; ++gate) {
        const T* top = weights + (lane_group() * 3 + gate) * stride + k;
        mma_packs(d[gate], load_pack<true>(top, 0), load_pack<true>(top + 8 * 3 * stride, 0), x[gate]);
      }
    }
#pragma unroll
    for (int element = 0; element < ELEMENTS; ++element) {
#pragma unroll
      for (int gate = 0; gate < 3; ++gate) product[element][gate] = d[gate][element];
    }
  }
};

template <typename T, int BYTES = sizeof(T)>
struct Tile : ScalarTile<T> {};
template <typename T>
struct Tile<T, 2> : FragmentTile<T> {};

// This block's columns of the weights.
template <Pass PASS, typename T>
struct SharedWeights {
  T* values;  // [column, gate, stride], with zeros beyond S.
  int batch, state, stride, tiles, first_column;

  __device__ SharedWeights(const T* weights, int batch, int features, int state) : batch(batch), state(state) {
    extern __shared__ __align__(16) unsigned char dynamic_shared[];
    values = reinterpret_cast<T*>(dynamic_shared);
    tiles = divide_up(divide_up(state, Tile<T>::COLUMNS), gridDim.x);
    first_column = blockIdx.x * tiles * Tile<T>::COLUMNS;
    const int packs = divide_up(state * sizeof(T), 128) * 8, columns = tiles * Tile<T>::COLUMNS;
    stride = (packs * 16 + Tile<T>::PADDING_BYTES) / sizeof(T);
    const bool is_aligned = PASS == Pass::FORWARD && packs_are_aligned<T>(features, state, weights);
#pragma unroll 2
    for (int index = threadIdx.x; index < 3 * columns * packs; index += GRID_WARPS * 32) {
      // Neighbouring threads read neighbouring weights.
      const int gate = index / (columns * packs), rest = index % (columns * packs);
      const int column = PASS == Pass::FORWARD ? rest / packs : rest % columns;
      const int k = (PASS == Pass::FORWARD ? rest % packs : rest / columns) * Pack<T>::SIZE;
      *reinterpret_cast<Pack<T>*>(values + (column * 3 + gate) * stride + k) =
          is_aligned ? recurrent_pack<PASS, true>(weights, features, state, gate, first_column + column, k)
                     : recurrent_pack<PASS, false>(weights, features, state, gate, first_column + column, k);
    }
    __syncthreads();
  }

  // Calls `work` with the first row and the first column of each of this warp's tiles.
  template <typename Work>
  __device__ __forceinline__ void for_each_tile(Work work) const {
    for (int tile = threadIdx.x / 32;; tile += GRID_WARPS) {
      const int row = (tile / tiles * gridDim.y + blockIdx.y) * TILE_ROWS;
      const int column = first_column + tile % tiles * Tile<T>::COLUMNS;
      if (row >= batch) return;
      if (column < state) work(row, column);
    }
  }

  // `operand` is [B, S] forward, and [B, 3S] backward.
  __device__ __forceinline__ void multiply(const T* operand, int row, int column, LltmSum<T> (&product)[Tile<T>::ELEMENTS][3]) const {
    const int row_stride = PASS == Pass::FORWARD ? state : 3 * state, gate_stride = PASS == Pass::FORWARD ? 0 : state;
    const T* own = values + (column - first_column) * 3 * stride;
    operand += (long long)row * row_stride;
    if (packs_are_aligned<T>(0, state, operand)) {
      Tile<T>::template multiply<PASS, true>(own, stride, operand, row_stride, gate_stride, batch - row, state, product);
    } else {
      Tile<T>::template multiply<PASS, false>(own, stride, operand, row_stride, gate_stride, batch - row, state, product);
    }
  }

  // Calls `work` with each of this thread's elements of a tile: its number, its row and its column.
  template <typename Work>
  __device__ __forceinline__ void for_each_element(int tile_row, int tile_column, Work work) const {
#pragma unroll
    for (int element = 0; element < Tile<T>::ELEMENTS; ++element) {
      const int row = tile_row + Tile<T>::row(element), column = tile_column + Tile<T>::column(element);
      if (row < batch && column < state) work(element, row, column);
    }
  }
};

template <typename T>
__device__ void forward_across_blocks(const LltmSequenceForward<T>& a) {
  using Sum = LltmSum<T>;
  const SharedWeights<Pass::FORWARD, T> weights(a.weights, a.batch, a.features, a.state);
  Sum* carried = static_cast<Sum*>(a.scratch.workspace);
  for (int step = 0; step < a.steps; ++step) {
    if (step > 0) lltm_grid_sync(a.scratch);
    const T* h = step > 0 ? a.new_h + (long long)(step - 1) * a.batch * a.state : a.old_h;
    weights.for_each_tile([&](int tile_row, int tile_column) {
      // These are asked for first, and arrive during the product.
      Projected<Sum> projected[Tile<T>::ELEMENTS] = {};
      Sum cell[Tile<T>::ELEMENTS] = {}, product[Tile<T>::ELEMENTS][3];
      weights.for_each_element(tile_row, tile_column, [&](int element, int row, int column) {
        const long long at = (long long)row * a.state + column;
        projected[element] = load_projected(a, step, row, column);
        cell[element] = step > 0 ? carried[at] : Sum(a.old_cell[at]);
      });
      weights.multiply(h, tile_row, tile_column, product);
      weights.for_each_element(tile_row, tile_column, [&](int element, int row, int column) {
        const long long at = (long long)row * a.state + column;
        const Activated<Sum> next = activate(product[element], projected[element], cell[element]);
        store_step(a, step, row, column, next);
        carried[at] = next.cell;
        if (step == a.steps - 1) a.new_cell[at] = next.cell;
      });
    });
  }
}

template <typename T>
__device__ void backward_across_blocks(const LltmSequenceBackward<T>& a) {
  using Sum = LltmSum<T>;
  const SharedWeights<Pass::BACKWARD, T> weights(a.weights, a.batch, a.features, a.state);
  Sum* carried = static_cast<Sum*>(a.scratch.workspace);
  // Step -1 is the product alone, which gives d_old_h.
  for (int step = a.steps - 1; step >= (a.d_old_h ? -1 : 0); --step) {
    const bool is_last = step == a.steps - 1;
    if (!is_last) lltm_grid_sync(a.scratch);
    weights.for_each_tile([&](int tile_row, int tile_column) {
      Incoming<Sum> incoming[Tile<T>::ELEMENTS] = {};
      Sum grad_cell[Tile<T>::ELEMENTS] = {}, product[Tile<T>::ELEMENTS][3] = {};
      weights.for_each_element(tile_row, tile_column, [&](int element, int row, int column) {
        if (step < 0) return;
        incoming[element] = load_incoming(a, step, row, column);
        grad_cell[element] = is_last ? lltm_read(a.grad_cell, row, column) : carried[(long long)row * a.state + column];
      });
      if (!is_last) weights.multiply(a.d_gates + (long long)(step + 1) * a.batch * 3 * a.state, tile_row, tile_column, product);
      weights.for_each_element(tile_row, tile_column, [&](int element, int row, int column) {
        const long long at = (long long)row * a.state + column;
        const Sum d_h_later = product[element][0] + product[element][1] + product[element][2];
        if (step < 0) {
          a.d_old_h[at] = d_h_later;
          return;
        }
        const Derivatives<Sum> d = differentiate(incoming[element].slopes, incoming[element].grad_h + d_h_later, grad_cell[element]);
        store_d_gates(a, (long long)step * a.batch + row, column, d);
        carried[at] = d.cell;
        if (step == 0 && a.d_old_cell) a.d_old_cell[at] = d.cell;
      });
    });
  }
}

// A block keeps all of the recurrent weights in its registers, and takes its own batch rows through
// every step. Blocks never wait for each other, and a step costs one __syncthreads.
//
// Each thread has one element of the state, of which S is padded to WIDTH with zeros.

// Two threads share a column of one row, and each holds half of its weights.
template <typename T, int STATE>
struct ScalarWeights {
  static constexpr int WIDTH = STATE, STRIDE = WIDTH, ROWS = 1, PACKS = WIDTH / Pack<T>::SIZE / 2;
  Pack<T> packs[3][PACKS];

  __device__ static int row() { return 0; }
  __device__ static int column() { return threadIdx.x / 2; }
  __device__ static bool stores() { return threadIdx.x % 2 == 0; }
  __device__ static int k_of(int pack) { return (2 * pack + threadIdx.x % 2) * Pack<T>::SIZE; }

  // `from` gives the pack that a column has at some k.
  template <typename From>
  __device__ void fetch(int gate, int pack, From from) {
    packs[gate][pack] = from(column(), k_of(pack));
  }

  // Each gate's operand is ROWS rows of STRIDE, and starts `gate_stride` after the last one's.
  __device__ void multiply(const T* operand, int gate_stride, T (&product)[3]) const {
    T sums[3] = {};
#pragma unroll
    for (int pack = 0; pack < PACKS; ++pack) {
#pragma unroll
      for (int gate = 0; gate < 3; ++gate) {
        const Pack<T> x = load_pack<true>(operand + gate * gate_stride + k_of(pack), 0);
#pragma unroll
        for (int n = 0; n < Pack<T>::SIZE; ++n) sums[gate] += packs[gate][pack].word[n] * x.word[n];
      }
    }
#pragma unroll
    for (int gate = 0; gate < 3; ++gate) product[gate] = sums[gate] + __shfl_xor_sync(0xffffffff, sums[gate], 1);
  }
};

// A warp holds 16 columns as tensor-core fragments. B repeats two rows four times, so the four lanes
// of a group get the same four sums and keep one each: gate maths then fills every lane.
template <typename T>
struct FragmentWeights {
  // The padding puts the two rows in different banks.
  static constexpr int WIDTH = 128, STRIDE = WIDTH + 32, ROWS = 2, PACKS = WIDTH / 32;
  Pack<T> top[3][PACKS], bottom[3][PACKS];

  __device__ static int top_column() { return threadIdx.x / 32 * 16 + lane_group(); }
  __device__ static int row() { return lane_place() % 2; }
  __device__ static int column() { return top_column() + lane_place() / 2 * 8; }
  __device__ static bool stores() { return true; }
  __device__ static int k_of(int pack) { return (4 * pack + lane_place()) * Pack<T>::SIZE; }

  template <typename From>
  __device__ void fetch(int gate, int pack, From from) {
    top[gate][pack] = from(top_column(), k_of(pack));
    bottom[gate][pack] = from(top_column() + 8, k_of(pack));
  }

  __device__ void multiply(const T* operand, int gate_stride, float (&product)[3]) const {
    float d[3][4] = {};
#pragma unroll
    for (int pack = 0; pack < PACKS; ++pack) {
#pragma unroll
      for (int gate = 0; gate < 3; ++gate) {
        const T* x = operand + gate * gate_stride + lane_group() % 2 * STRIDE + k_of(pack);
        mma_packs(d[gate], top[gate][pack], bottom[gate][pack], load_pack<true>(x, 0));
      }
    }
#pragma unroll
    for (int gate = 0; gate < 3; ++gate) {
      product[gate] = lane_place() < 2 ? (row() ? d[gate][1] : d[gate][0]) : (row() ? d[gate][3] : d[gate][2]);
    }
  }
};

template <bool ALIGNED, typename Weights, typename T>
__device__ __forceinline__ void load_weights(Weights& weights, const LltmSequenceForward<T>& a) {
#pragma unroll
  for (int index = 0; index < 3 * Weights::PACKS; ++index) {
    const int gate = index / Weights::PACKS;
    weights.fetch(gate, index % Weights::PACKS, [&](int column, int k) {
      return recurrent_pack<Pass::FORWARD, ALIGNED>(a.weights, a.features, a.state, gate, column, k);
    });
  }
}

// It goes through shared memory, some rows at a time. Straight from the tensor, the addresses would make the weights spill.
template <typename Weights, typename T>
__device__ __forceinline__ void load_transposed_weights(Weights& weights, const LltmSequenceBackward<T>& a) {
  constexpr int WIDTH = Weights::WIDTH, HEIGHT = 64, STRIDE = WIDTH + (sizeof(T) == 2 ? 2 : 4);
  __shared__ T staged[HEIGHT][STRIDE];
#pragma unroll
  for (int index = 0; index < 3 * Weights::PACKS; ++index) {
    const int gate = index / Weights::PACKS, pack = index % Weights::PACKS, first_k = pack * (WIDTH / Weights::PACKS);
    if (first_k % HEIGHT == 0) {
      __syncthreads();
      // A block has two threads for each column.
      const int column = threadIdx.x % WIDTH, rows = column < a.state ? a.state - first_k : 0;
      const long long depth = a.state + a.features;
      const T* source = a.weights + (gate * a.state + first_k) * depth + column;
#pragma unroll 8
      for (int k = threadIdx.x / WIDTH; k < HEIGHT; k += 2) staged[k][column] = k < rows ? source[k * depth] : T{};
      __syncthreads();
    }
    weights.fetch(gate, pack, [&](int column, int k) {
      return gather_pack(&staged[k - first_k / HEIGHT * HEIGHT][column], STRIDE, Pack<T>::SIZE);
    });
  }
}

template <typename Weights, typename T>
__device__ __forceinline__ void forward_in_block(const LltmSequenceForward<T>& a) {
  using Sum = LltmSum<T>;
  // A step reads one half while it writes the other.
  __shared__ __align__(16) T h[2][Weights::ROWS][Weights::STRIDE];
  Weights weights;
  if (packs_are_aligned<T>(a.features, a.state, a.weights)) {
    load_weights<true>(weights, a);
  } else {
    load_weights<false>(weights, a);
  }
  const int column = Weights::column();
  for (int first_row = blockIdx.x * Weights::ROWS; first_row < a.batch; first_row += gridDim.x * Weights::ROWS) {
    const int row = first_row + Weights::row();
    const long long element = (long long)row * a.state + column;
    const bool is_live = Weights::stores() && row < a.batch && column < a.state;
    Sum cell = 0, last_h = 0;
    Projected<Sum> ahead = {};
    if (is_live) {
      cell = a.old_cell[element];
      last_h = a.old_h[element];
      ahead = load_projected(a, 0, row, column);
    }
    for (int step = 0; step < a.steps; ++step) {
      if (Weights::stores()) h[step % 2][Weights::row()][column] = last_h;
      const Projected<Sum> projected = ahead;
      if (is_live && step + 1 < a.steps) ahead = load_projected(a, step + 1, row, column);
      __syncthreads();
      Sum product[3];
      weights.multiply(h[step % 2][0], 0, product);
      if (is_live) {
        const Activated<Sum> next = activate(product, projected, cell);
        store_step(a, step, row, column, next);
        cell = next.cell;
        last_h = next.h;
      }
    }
    if (is_live) a.new_cell[element] = cell;
    __syncthreads();
  }
}

template <typename Weights, typename T>
__device__ __forceinline__ void backward_in_block(const LltmSequenceBackward<T>& a) {
  using Sum = LltmSum<T>;
  __shared__ __align__(16) T d_gates[2][3][Weights::ROWS][Weights::STRIDE];
  Weights weights;
  load_transposed_weights(weights, a);
  const int column = Weights::column();
  for (int first_row = blockIdx.x * Weights::ROWS; first_row < a.batch; first_row += gridDim.x * Weights::ROWS) {
    const int row = first_row + Weights::row();
    const bool is_live = Weights::stores() && row < a.batch && column < a.state;
    Sum d_h_later = 0;
    Derivatives<Sum> d = {};
    Incoming<Sum> ahead = {};
    if (is_live) {
      d.cell = lltm_read(a.grad_cell, row, column);
      ahead = load_incoming(a, a.steps - 1, row, column);
    }
    for (int step = a.steps - 1; step >= 0; --step) {
      if (is_live) {
        d = differentiate(ahead.slopes, ahead.grad_h + d_h_later, d.cell);
        if (step > 0) ahead = load_incoming(a, step - 1, row, column);
        store_d_gates(a, (long long)step * a.batch + row, column, d);
      }
#pragma unroll
      for (int gate = 0; gate < 3; ++gate) {
        if (Weights::stores()) d_gates[step % 2][gate][Weights::row()][column] = d.gate[gate];
      }
      __syncthreads();
      Sum product[3];
      weights.multiply(d_gates[step % 2][0][0], Weights::ROWS * Weights::STRIDE, product);
      d_h_later = product[0] + product[1] + product[2];
    }
    if (is_live && a.d_old_h) a.d_old_h[(long long)row * a.state + column] = d_h_later;
    if (is_live && a.d_old_cell) a.d_old_cell[(long long)row * a.state + column] = d.cell;
    __syncthreads();
  }
}

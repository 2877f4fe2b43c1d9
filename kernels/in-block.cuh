// A block keeps all of the recurrent weights in its registers, and takes its own batch rows through
// every step. Blocks never wait for each other, and a step costs one __syncthreads.
//
// Each thread has one element of the state, of which S is padded to WIDTH with zeros.

// A team of lanes shares some columns of one row, and each lane holds a part of their weights.
// Backward's operand is three times as long, so its teams are larger, and read less of it for each product.
template <Pass PASS, typename T, int STATE>
struct ScalarWeights {
  static constexpr int WIDTH = STATE, STRIDE = WIDTH, ROWS = 1;
  static constexpr int HALVINGS = PASS == Pass::FORWARD ? 0 : 2, COLUMNS = 1 << HALVINGS, GATES = PASS == Pass::FORWARD ? 3 : 1;
  static constexpr int MEMBERS = 2 * COLUMNS, TEAMS = 32 / MEMBERS, PACKS = WIDTH / Pack<T>::SIZE / MEMBERS;
  Pack<T> packs[3][PACKS][COLUMNS];

  __device__ static int member() { return threadIdx.x % 32 / TEAMS; }
  __device__ static int row() { return 0; }
  __device__ static int column() { return (threadIdx.x / 32 * TEAMS + threadIdx.x % TEAMS) * COLUMNS + member() / 2; }
  __device__ static bool stores() { return member() % 2 == 0; }
  __device__ static int k_of(int pack) { return (MEMBERS * pack + member()) * Pack<T>::SIZE; }

  template <bool ALIGNED, typename Arguments>
  __device__ void fetch(const Arguments& a, int gate) {
#pragma unroll
    for (int pack = 0; pack < PACKS; ++pack) {
      Pack<T>(&own)[COLUMNS] = packs[gate][pack];
      if constexpr (PASS == Pass::FORWARD) {
        own[0] = recurrent_pack<PASS, ALIGNED>(a, gate, column(), k_of(pack));
      } else {
#pragma unroll
        for (int n = 0; n < COLUMNS; n += Pack<T>::SIZE) {
          load_transposed<ALIGNED>(own + n, a, gate, column() / COLUMNS * COLUMNS + n, k_of(pack));
        }
        order_for_sums(own);
      }
    }
  }

  // Place n gets column() ^ n, as sum_over_lanes needs.
  __device__ static void order_for_sums(Pack<T> (&own)[COLUMNS]) {
#pragma unroll
    for (int bit = 1; bit < COLUMNS; bit *= 2) {
#pragma unroll
      for (int n = 0; n < COLUMNS; ++n) {
        if (n & bit || !(column() & bit)) continue;
        const Pack<T> lower = own[n];
        own[n] = own[n + bit];
        own[n + bit] = lower;
      }
    }
  }

  // Each gate's operand is ROWS rows of STRIDE, and starts `gate_stride` after the last one's.
  __device__ void multiply(const T* operand, int gate_stride, T (&product)[GATES]) const {
    T sums[COLUMNS * GATES] = {};
#pragma unroll
    for (int pack = 0; pack < PACKS; ++pack) {
#pragma unroll
      for (int gate = 0; gate < 3; ++gate) {
        const Pack<T> x = load_pack<true>(operand + gate * gate_stride + k_of(pack), 0);
#pragma unroll
        for (int own = 0; own < COLUMNS; ++own) add_product(sums[own * GATES + gate % GATES], packs[gate][pack][own], x);
      }
    }
    sum_over_lanes<HALVINGS>(sums);
#pragma unroll
    for (int gate = 0; gate < GATES; ++gate) product[gate] = sums[gate] + __shfl_xor_sync(0xffffffff, sums[gate], TEAMS);
  }
};

// A warp holds 16 columns as tensor-core fragments. B repeats two rows four times, so the four lanes
// of a group get the same four sums and keep one each: gate maths then fills every lane.
LLTM_CONSTANT(FRAGMENT_ROWS, 2);

template <Pass PASS, typename T, int STATE>
struct FragmentWeights {
  // The padding puts the two rows in different banks.
  static constexpr int WIDTH = STATE, STRIDE = WIDTH + 32, ROWS = FRAGMENT_ROWS, PACKS = WIDTH / 32;
  static constexpr int GATES = PASS == Pass::FORWARD ? 3 : 1;
  Pack<T> top[3][PACKS], bottom[3][PACKS];

  __device__ static int top_column() { return threadIdx.x / 32 * 16 + lane_group(); }
  __device__ static int row() { return lane_place() % 2; }
  __device__ static int column() { return top_column() + lane_place() / 2 * 8; }
  __device__ static bool stores() { return true; }
  __device__ static int k_of(int pack) { return (4 * pack + lane_place()) * Pack<T>::SIZE; }

  template <bool ALIGNED>
  __device__ void fetch(const LltmSequenceForward<T>& a, int gate) {
#pragma unroll
    for (int pack = 0; pack < PACKS; ++pack) {
      top[gate][pack] = recurrent_pack<PASS, ALIGNED>(a, gate, top_column(), k_of(pack));
      bottom[gate][pack] = recurrent_pack<PASS, ALIGNED>(a, gate, top_column() + 8, k_of(pack));
    }
  }

  // Backward gathers single values, a few packs at a time. Unrolled, it would ask for them all at once, and spill.
  template <bool ALIGNED>
  __device__ void fetch(const LltmSequenceBackward<T>& a, int gate) {
    auto& own = staged();
#pragma unroll 4
    for (int n = 0; n < 2 * PACKS; ++n) {
      own[n][threadIdx.x] = recurrent_pack<PASS, false>(a, gate, top_column() + n % 2 * 8, k_of(n / 2));
    }
#pragma unroll
    for (int pack = 0; pack < PACKS; ++pack) {
      top[gate][pack] = own[2 * pack][threadIdx.x];
      bottom[gate][pack] = own[2 * pack + 1][threadIdx.x];
    }
  }

  __device__ static auto& staged() {
    __shared__ Pack<T> packs[2 * PACKS][2 * WIDTH];
    return packs;
  }

  __device__ void multiply(const T* operand, int gate_stride, float (&product)[GATES]) const {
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
      const float own = lane_place() < 2 ? (row() ? d[gate][1] : d[gate][0]) : (row() ? d[gate][3] : d[gate][2]);
      product[gate % GATES] = gate < GATES ? own : product[0] + own;
    }
  }
};

template <typename Weights, template <typename> class Arguments, typename T>
__device__ __forceinline__ void load_weights(Weights& weights, const Arguments<T>& a) {
  if (packs_are_aligned<T>(a.features, a.state, a.weights)) {
#pragma unroll
    for (int gate = 0; gate < 3; ++gate) weights.template fetch<true>(a, gate);
  } else {
#pragma unroll
    for (int gate = 0; gate < 3; ++gate) weights.template fetch<false>(a, gate);
  }
}

template <template <Pass, typename, int> class Layout, int WIDTH, typename T>
__device__ __forceinline__ void forward_in_block(const LltmSequenceForward<T>& a) {
  using Sum = LltmSum<T>;
  using Weights = Layout<Pass::FORWARD, T, WIDTH>;
  // A step reads one half while it writes the other.
  __shared__ __align__(16) T h[2][Weights::ROWS][Weights::STRIDE];
  Weights weights;
  load_weights(weights, a);
  const int column = Weights::column();
  for (int top_row = blockIdx.x * Weights::ROWS; top_row < a.batch; top_row += gridDim.x * Weights::ROWS) {
    const int row = top_row + Weights::row(), steps = steps_of_row(a, top_row);
    const int own_steps = Weights::stores() && column < a.state ? steps_of_row(a, row) : 0;
    const long long element = (long long)row * a.state + column;
    Sum cell = 0;
    ForwardPlace<T> place(a, row, column);
    Projected<T> projected = {};
    if (own_steps > 0) {
      cell = a.old_cell[element];
      projected = place.load();
    }
    if (Weights::stores()) h[0][Weights::row()][column] = h[1][Weights::row()][column] = own_steps > 0 ? a.old_h[element] : T{};
    for (int step = 0; step < steps; ++step) {
      __syncthreads();
      const int rows = rows_of_step(a, step);
      Sum gates[3];
      weights.multiply(h[step % 2][0], 0, gates);
#pragma unroll
      for (int gate = 0; gate < 3; ++gate) gates[gate] += projected.gate[gate];
      place.move_input(rows);
      if (step + 1 < own_steps) projected = place.load();
      const Activated<Sum> next = activate(gates[0], gates[1], gates[2], cell);
      if (step < own_steps) {
        h[(step + 1) % 2][Weights::row()][column] = next.h;
        place.store(next);
        cell = next.cell;
      }
      place.move_outputs(rows);
    }
    if (own_steps > 0) a.new_cell[element] = cell;
    __syncthreads();
  }
}

template <template <Pass, typename, int> class Layout, int WIDTH, typename T>
__device__ __forceinline__ void backward_in_block(const LltmSequenceBackward<T>& a) {
  using Sum = LltmSum<T>;
  using Weights = Layout<Pass::BACKWARD, T, WIDTH>;
  __shared__ __align__(16) T d_gates[2][3][Weights::ROWS][Weights::STRIDE];
  Weights weights;
  load_weights(weights, a);
  const int column = Weights::column();
  for (int top_row = blockIdx.x * Weights::ROWS; top_row < a.batch; top_row += gridDim.x * Weights::ROWS) {
    const int row = top_row + Weights::row(), steps = steps_of_row(a, top_row);
    const int own_steps = Weights::stores() && column < a.state ? steps_of_row(a, row) : 0;
    Sum d_h_later = 0;
    Derivatives<Sum> d = {};
    BackwardPlace<T> place(a, own_steps - 1, rows_before(a, own_steps - 1), row, column);
    Incoming<T> incoming = {};
    if (own_steps > 0) {
      d.cell = lltm_read(a.grad_cell, row, column);
      incoming = place.load();
    }
    for (int step = steps - 1; step >= 0; --step) {
      const bool is_live = step < own_steps;
      const int earlier_rows = rows_of_step(a, max(step - 1, 0));
      if (is_live) d = differentiate(incoming.slopes, incoming.grad_h + d_h_later, d.cell);
#pragma unroll
      for (int gate = 0; gate < 3; ++gate) {
        if (Weights::stores()) d_gates[step % 2][gate][Weights::row()][column] = d.gate[gate];
      }
      __syncthreads();
      if (is_live) {
        place.store(d);
        place.move_back(earlier_rows);
        if (step > 0) incoming = place.load();
      }
      Sum product[1];
      weights.multiply(d_gates[step % 2][0][0], Weights::ROWS * Weights::STRIDE, product);
      if (is_live) d_h_later = product[0];
    }
    if (own_steps > 0 && a.d_old_h) a.d_old_h[(long long)row * a.state + column] = d_h_later;
    if (own_steps > 0 && a.d_old_cell) a.d_old_cell[(long long)row * a.state + column] = d.cell;
    __syncthreads();
  }
}

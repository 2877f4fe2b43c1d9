// What both kinds of persistent kernel share.

// Forward multiplies h by the recurrent weights, and backward multiplies d_gates by their transpose.
enum class Pass { FORWARD, BACKWARD };

// The weights of one gate that a pack of the operand, from `k` on, meets in `column` of the product. Zeros lie beyond S.
template <Pass PASS, bool ALIGNED, template <typename> class Arguments, typename T>
__device__ __forceinline__ Pack<T> recurrent_pack(const Arguments<T>& a, int gate, int column, int k) {
  const long long depth = a.state + a.features;
  const int count = column < a.state ? a.state - k : 0;
  if (PASS == Pass::FORWARD) return load_pack_or_zeros<ALIGNED>(a.weights + (gate * a.state + column) * depth + k, count);
  return gather_pack(a.weights + (gate * a.state + k) * depth + column, depth, count);
}

// Backward's packs for as many neighbouring columns as a pack has values.
template <bool ALIGNED, typename T>
__device__ __forceinline__ void load_transposed(Pack<T>* columns, const LltmSequenceBackward<T>& a, int gate,
                                                int first_column, int k) {
  Pack<T> rows[Pack<T>::SIZE];
#pragma unroll
  for (int n = 0; n < Pack<T>::SIZE; ++n) rows[n] = recurrent_pack<Pass::FORWARD, ALIGNED>(a, gate, k + n, first_column);
#pragma unroll
  for (int column = 0; column < Pack<T>::SIZE; ++column) {
#pragma unroll
    for (int n = 0; n < Pack<T>::WORDS; ++n) {
      if constexpr (sizeof(T) == 2) {
        const unsigned halves = column % 2 ? 0x7632 : 0x5410;
        columns[column].word[n] = __byte_perm(rows[2 * n].word[column / 2], rows[2 * n + 1].word[column / 2], halves);
      } else {
        columns[column].word[n] = rows[n].word[column];
      }
    }
  }
}

// Adds up the lanes that differ in their highest ROUNDS bits. Those bits number a part of the results, and
// a lane holds part p at place p ^ its own number. Each exchange then halves its sums, and it ends with its own part.
template <int ROUNDS, int COUNT, typename Sum>
__device__ __forceinline__ void sum_over_lanes(Sum (&sums)[COUNT]) {
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const int bit = 16 >> round, half = COUNT / 2 >> round;
#pragma unroll
    for (int n = 0; n < COUNT / 2; ++n) {
      if (n < half) sums[n] += __shfl_xor_sync(0xffffffff, sums[n + half], bit);
    }
  }
}

// The rows of all steps before this one. Steps beyond either end count as that end.
template <typename Arguments>
__device__ __forceinline__ long long rows_before(const Arguments& a, int step) {
  step = max(0, min(step, a.steps));
  return a.packing.starts ? a.packing.starts[step] : (long long)step * a.batch;
}

template <typename Arguments>
__device__ __forceinline__ int steps_of_row(const Arguments& a, int row) {
  return row >= a.batch ? 0 : a.packing.starts ? a.packing.lengths[row] : a.steps;
}

template <typename Arguments>
__device__ __forceinline__ int rows_of_step(const Arguments& a, int step) {
  return a.packing.starts ? int(a.packing.starts[step + 1] - a.packing.starts[step]) : a.batch;
}

// This and Incoming are asked for early. They stay in T, since converting a value waits for it.
template <typename T>
struct Projected {
  T gate[3];
};

// One element of forward's tensors. Rows are counted over all steps.
template <typename T>
struct ForwardPlace {
  const LltmSequenceForward<T>& a;
  const T* projected;
  T* new_h;
  LltmSum<T>* saved;

  __device__ ForwardPlace(const LltmSequenceForward<T>& a, long long row, int column)
      : a(a), projected(a.projected + column), new_h(a.new_h + column), saved(a.saved + column) {
    move_input(row);
    move_outputs(row);
  }

  template <typename Count>
  __device__ void move_input(Count rows) { projected += (long long)rows * (3 * a.state); }

  template <typename Count>
  __device__ void move_outputs(Count rows) {
    new_h += (long long)rows * a.state;
    saved += (long long)rows * (4 * a.state);
  }

  __device__ Projected<T> load() const { return {{projected[0], projected[a.state], projected[2 * a.state]}}; }

  __device__ void store(const Activated<LltmSum<T>>& next) const {
    *new_h = next.h;
    if (a.saved) store_slopes(saved, a.state, next.slopes);
  }
};

// What backward reads of one element. None of it depends on a later step.
template <typename T>
struct Incoming {
  Slopes<LltmSum<T>> slopes;
  T grad_h;
};

// One element of backward's tensors.
template <typename T>
struct BackwardPlace {
  const LltmSequenceBackward<T>& a;
  const LltmSum<T>* saved;
  const T* grad_h;
  T* d_gates;

  // `first_row` is rows_before(a, step).
  __device__ BackwardPlace(const LltmSequenceBackward<T>& a, int step, long long first_row, int row, int column)
      : a(a),
        saved(a.saved + (first_row + row) * (4 * a.state) + column),
        grad_h(a.grad_h.data + row * a.grad_h.row_stride + column * a.grad_h.column_stride +
               (a.packing.starts ? first_row * a.grad_h.row_stride : step * a.step_stride)),
        d_gates(a.d_gates + (first_row + row) * (3 * a.state) + column) {}

  // To the step before, which has that many rows.
  __device__ void move_back(int rows) {
    saved -= (long long)rows * (4 * a.state);
    grad_h -= a.packing.starts ? rows * a.grad_h.row_stride : a.step_stride;
    d_gates -= (long long)rows * (3 * a.state);
  }

  __device__ Incoming<T> load() const { return {load_slopes(saved, a.state), a.grad_h.data ? *grad_h : T{}}; }
  __device__ void store(const Derivatives<LltmSum<T>>& d) const { store_d_gates(d_gates, a.state, d); }
};

// What both kinds of persistent kernel share.

// Forward multiplies h by the recurrent weights, and backward multiplies d_gates by their transpose.
enum class Pass { FORWARD, BACKWARD };

// The weights of one gate that a pack of the operand, from `k` on, meets in `column` of the product. Zeros lie beyond S.
template <Pass PASS, bool ALIGNED, typename T>
__device__ __forceinline__ Pack<T> recurrent_pack(const T* weights, int features, int state, int gate, int column, int k) {
  const long long depth = state + features;
  const int count = column < state ? state - k : 0;
  if (PASS == Pass::FORWARD) return load_pack_or_zeros<ALIGNED>(weights + (gate * state + column) * depth + k, count);
  return gather_pack(weights + (gate * state + k) * depth + column, depth, count);
}

template <typename Sum>
struct Projected {
  Sum gate[3];
};

template <typename T>
__device__ __forceinline__ Projected<LltmSum<T>> load_projected(const LltmSequenceForward<T>& a, int step, int row, int column) {
  const T* projected = a.projected + ((long long)step * a.batch + row) * 3 * a.state + column;
  return {{projected[0], projected[a.state], projected[2 * a.state]}};
}

template <typename Sum>
__device__ __forceinline__ Activated<Sum> activate(const Sum (&product)[3], const Projected<Sum>& projected, Sum old_cell) {
  return activate(product[0] + projected.gate[0], product[1] + projected.gate[1], product[2] + projected.gate[2], old_cell);
}

template <typename T>
__device__ __forceinline__ void store_step(const LltmSequenceForward<T>& a, int step, int row, int column,
                                           const Activated<LltmSum<T>>& next) {
  const long long row_of_all = (long long)step * a.batch + row;
  a.new_h[row_of_all * a.state + column] = next.h;
  save_slopes(a, row_of_all, column, next.slopes);
}

// What backward reads of one element. None of it depends on a later step, so it can be asked for early.
template <typename Sum>
struct Incoming {
  Slopes<Sum> slopes;
  Sum grad_h;
};

template <typename T>
__device__ __forceinline__ Incoming<LltmSum<T>> load_incoming(const LltmSequenceBackward<T>& a, int step, int row, int column) {
  LltmGradient<T> grad_h = a.grad_h;
  if (grad_h.data) grad_h.data += step * a.step_stride;
  return {load_slopes(a.saved, a.state, (long long)step * a.batch + row, column), lltm_read(grad_h, row, column)};
}

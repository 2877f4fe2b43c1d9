// The kernels that go with cuBLAS's products.

LLTM_PARAM(FORWARD_GATE_THREADS, 256);
LLTM_PARAM(BACKWARD_GATE_THREADS, 256, 64, 128);
// Those of a block of d_bias. Their slopes fill a sector.
LLTM_CONSTANT(BIAS_COLUMNS, 8);
LLTM_REQUIRE(BACKWARD_GATE_THREADS % 32 == 0);

// One thread an element: 4 values read and up to 6 written, all coalesced.
template <typename T>
__device__ void forward_gates(const LltmForward<T>& a) {
  const long long element = (long long)blockIdx.x * FORWARD_GATE_THREADS + threadIdx.x;
  if (element < (long long)a.batch * a.state) finish_forward(a, element / a.state, element % a.state, {});
}

// It derives its columns' gradients again, which costs less than a launch to sum them.
template <typename T>
__device__ __forceinline__ void sum_bias(const LltmBackward<T>& a, int first_column) {
  constexpr int SLICES = BACKWARD_GATE_THREADS / BIAS_COLUMNS;
  __shared__ LltmSum<T> partial[SLICES][3][BIAS_COLUMNS];
  const int own = threadIdx.x % BIAS_COLUMNS, slice = threadIdx.x / BIAS_COLUMNS, column = first_column + own;
  LltmSum<T> sums[3] = {};
#pragma unroll 4
  for (int row = slice; row < (column < a.state ? a.batch : 0); row += SLICES) {
    const auto d = derivatives(a, row, column);
#pragma unroll
    for (int gate = 0; gate < 3; ++gate) sums[gate] += d.gate[gate];
  }
#pragma unroll
  for (int gate = 0; gate < 3; ++gate) partial[slice][gate][own] = sums[gate];
  __syncthreads();
  const int gate = slice;
  if (gate >= 3 || column >= a.state) return;
  LltmSum<T> total = 0;
#pragma unroll
  for (int other = 0; other < SLICES; ++other) total += partial[other][gate][own];
  a.d_bias[gate * a.state + column] = total;
}

// The first blocks sum d_bias. The rest have a thread for each element of [old_h, input], or of old_h alone.
template <typename T>
__device__ void backward_gates(const LltmBackward<T>& a) {
  const unsigned bias_blocks = a.d_bias ? divide_up(a.state, BIAS_COLUMNS) : 0;
  if (blockIdx.x < bias_blocks) return sum_bias(a, blockIdx.x * BIAS_COLUMNS);
  const long long element = (long long)(blockIdx.x - bias_blocks) * BACKWARD_GATE_THREADS + threadIdx.x;
  const int width = a.state + (a.joined ? a.features : 0);
  const long long row = element / width, column = element % width;
  if (row >= a.batch) return;
  if (column >= a.state) {
    a.joined[element] = a.input[row * a.features + column - a.state];
    return;
  }
  const T old_h = a.joined ? a.old_h[row * a.state + column] : T{};
  store_derivatives(a, row, column, derivatives(a, row, column));
  if (a.joined) a.joined[element] = old_h;
}

LLTM_GATES_FORWARD(forward_gates, types(f32, f64, f16, bf16), block(FORWARD_GATE_THREADS),
                   grid(ceil_div(batch * state, FORWARD_GATE_THREADS)));
LLTM_GATES_BACKWARD(backward_gates, types(f32, f64, f16, bf16), block(BACKWARD_GATE_THREADS),
                    grid(wants_bias * ceil_div(state, BIAS_COLUMNS) +
                         ceil_div(batch * (state + wants_weights * features), BACKWARD_GATE_THREADS)));

// One block's part of across-blocks.cuh: its columns of the recurrent weights, which stay in shared
// memory, and its group's rows, whose operands pass from block to block through the workspace.

LLTM_CONSTANT(GRID_WARPS, 8);
// It puts the two strips of a tile in different banks.
LLTM_CONSTANT(STRIP_PADDING_PACKS, 4);
LLTM_CONSTANT(LINE_BYTES, 128);

template <Pass PASS, typename T>
struct BlockShare {
  using Sum = LltmSum<T>;
  static constexpr int RESULTS = PASS == Pass::FORWARD ? 3 : 1, OPERANDS = 3 / RESULTS, THREADS = 32 * GRID_WARPS;
  using Tile = WarpTile<OPERANDS, RESULTS, T>;
  static constexpr int COLUMNS = Tile::STRIPS * Tile::STRIP, TILE_ELEMENTS = TILE_ROWS * COLUMNS;
  static constexpr int CHUNK = Tile::CHUNK_PACKS * Pack<T>::SIZE;
  // The packs in one chunk.
  static constexpr int OF_STRIP = 3 * Tile::STRIP * Tile::CHUNK_PACKS, OF_OPERAND = TILE_ROWS * Tile::CHUNK_PACKS;
  using Partial = Sum[RESULTS][TILE_ELEMENTS];
  // The workspace has a record for each tile of rows: a line for a count, and then one of these for each chunk.
  struct Chunk {
    Pack<T> operands[2][OPERANDS][OF_OPERAND];  // For even and odd steps, with zeros beyond S.
    Sum carried[TILE_ROWS][CHUNK];              // The cell state, or its gradient.
  };

  int chunks, strips, strip_packs, first_column, end_column, workers;
  Pack<T>* weights;
  Partial* partials;  // One for each warp that works.
  char* records;

  template <typename Arguments>
  __device__ BlockShare(const Arguments& a) : chunks(divide_up(a.state, CHUNK)) {
    extern __shared__ __align__(16) unsigned char dynamic_shared[];
    unsigned shared_bytes;
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(shared_bytes));
    const int most_strips = divide_up(divide_up(a.state, Tile::STRIP), gridDim.x);
    first_column = blockIdx.x * most_strips * Tile::STRIP;
    end_column = min(first_column + most_strips * Tile::STRIP, a.state);
    strips = divide_up(end_column - first_column, Tile::STRIP);
    strip_packs = chunks * OF_STRIP + STRIP_PADDING_PACKS;
    weights = reinterpret_cast<Pack<T>*>(dynamic_shared);
    partials = reinterpret_cast<Partial*>(weights + strips * strip_packs);
    workers = min(GRID_WARPS, int((shared_bytes - strips * strip_packs * sizeof(Pack<T>)) / sizeof(Partial)));
    records = static_cast<char*>(a.scratch.workspace) + -reinterpret_cast<size_t>(a.scratch.workspace) % LINE_BYTES;
  }

  template <typename Arguments>
  __device__ __forceinline__ void load_weights(const Arguments& a) const {
    if (packs_are_aligned<T>(a.features, a.state, a.weights)) {
      copy_weights<true>(a);
    } else {
      copy_weights<false>(a);
    }
    __syncthreads();
  }

  // Forward copies single packs. Backward reads a square of them along the weights' rows, and transposes it.
  template <bool ALIGNED, typename Arguments>
  __device__ __forceinline__ void copy_weights(const Arguments& a) const {
    constexpr int SIDE = PASS == Pass::BACKWARD && ALIGNED ? Pack<T>::SIZE : 1, AT_ONCE = ALIGNED ? 16 / SIDE : 2;
    constexpr unsigned ACROSS = Tile::STRIP / SIDE, SQUARES = 3 * ACROSS * Tile::CHUNK_PACKS;
    const unsigned count = chunks * strips * SQUARES;
    for (unsigned first = threadIdx.x; first < count; first += AT_ONCE * THREADS) {
      Pack<T> squares[AT_ONCE][SIDE];
      int places[AT_ONCE];
#pragma unroll
      for (int n = 0; n < AT_ONCE; ++n) {
        const unsigned index = first + n * THREADS, pack = index % Tile::CHUNK_PACKS, rest = index / Tile::CHUNK_PACKS;
        const unsigned own = rest % (strips * ACROSS) * SIDE, section = rest / (strips * ACROSS), gate = section % 3;
        const int chunk = section / 3, column = first_column + own, k = chunk * CHUNK + pack * Pack<T>::SIZE;
        places[n] = own / Tile::STRIP * strip_packs + (section * Tile::STRIP + own % Tile::STRIP) * Tile::CHUNK_PACKS + pack;
        if constexpr (SIDE == 1) {
          squares[n][0] = recurrent_pack<PASS, ALIGNED>(a, gate, column, k);
        } else {
          load_transposed<ALIGNED>(squares[n], a, gate, column, k);
        }
      }
#pragma unroll
      for (int n = 0; n < AT_ONCE; ++n) {
#pragma unroll
        for (int column = 0; column < SIDE; ++column) {
          if (first + n * THREADS < count) weights[places[n] + column * Tile::CHUNK_PACKS] = squares[n][column];
        }
      }
    }
  }

  // The first row of one of the group's tiles.
  __device__ static int top_row(int own_tile) { return (own_tile * gridDim.y + blockIdx.y) * TILE_ROWS; }
  __device__ char* record(unsigned row) const { return records + row / TILE_ROWS * (LINE_BYTES + chunks * sizeof(Chunk)); }
  __device__ unsigned* count() const { return reinterpret_cast<unsigned*>(record(top_row(0))); }
  __device__ Chunk* chunk(int row, unsigned k) const { return reinterpret_cast<Chunk*>(record(row) + LINE_BYTES) + k / CHUNK; }

  __device__ Sum* carried(unsigned row, unsigned column) const {
    return &chunk(row, column)->carried[row % TILE_ROWS][column % CHUNK];
  }

  // In the first operand of even steps.
  __device__ T* operand(unsigned row, unsigned k) const {
    Pack<T>* pack = &chunk(row, k)->operands[0][0][Tile::slot(row % TILE_ROWS, k % CHUNK / Pack<T>::SIZE)];
    return reinterpret_cast<T*>(pack) + k % Pack<T>::SIZE;
  }

  // From there to another.
  __device__ static int packs_to(int step, int operand) { return ((step & 1) * OPERANDS + operand) * OF_OPERAND; }

  // Step 0's operand is `first`, as [B, S], or else zeros like the rest.
  __device__ void clear_operands(const T* first, int batch, int state) const {
    const int packs = chunks * Tile::CHUNK_PACKS;
    for (int top = top_row(0); top < batch; top += gridDim.y * TILE_ROWS) {
      for (int index = blockIdx.x * THREADS + threadIdx.x; index < TILE_ROWS * packs; index += gridDim.x * THREADS) {
        const int row = top + index / packs, k = index % packs * Pack<T>::SIZE;
        Pack<T>* own = reinterpret_cast<Pack<T>*>(operand(row, k));
        own[0] = gather_pack(first + (long long)row * state + k, 1, first && row < batch ? state - k : 0);
#pragma unroll
        for (int other = 1; other < 2 * OPERANDS; ++other) own[other * OF_OPERAND] = {};
      }
    }
  }

  // One warp's part of a tile, from the lane's first packs. The operands come from L2, so their loads run ahead.
  __device__ __forceinline__ void multiply(const Pack<T>* const (&own_weights)[Tile::LANE_STRIPS], const Pack<T>* own_operand,
                                           int chunk_count) const {
    constexpr int AT_ONCE = Tile::CHUNKS_AT_ONCE, STRIDE = sizeof(Chunk) / sizeof(Pack<T>);
    struct Loaded {
      Pack<T> x[AT_ONCE][OPERANDS][Tile::LANE_PACKS];
    } even, odd;
    const auto load = [&](Loaded& into, int first) {
#pragma unroll
      for (int n = 0; n < AT_ONCE; ++n) {
        if (first + n >= chunk_count) break;
        const Pack<T>* source = own_operand + (first + n) * STRIDE;
#pragma unroll
        for (int pack = 0; pack < OPERANDS * Tile::LANE_PACKS; ++pack) {
          into.x[n][pack / Tile::LANE_PACKS][pack % Tile::LANE_PACKS] = source[OF_OPERAND / Tile::LANE_PACKS * pack];
        }
      }
    };
    Tile tile;
    const auto add = [&](const Loaded& loaded, int first) {
#pragma unroll
      for (int n = 0; n < AT_ONCE; ++n) {
        if (n > 0 && first + n >= chunk_count) break;
        tile.add(own_weights, (first + n) * OF_STRIP, loaded.x[n]);
      }
    };
    load(even, 0);
    int first = 0;
#pragma unroll 1
    for (; first + AT_ONCE < chunk_count; first += 2 * AT_ONCE) {
      load(odd, first + AT_ONCE);
      add(even, first);
      load(even, first + 2 * AT_ONCE);
      add(odd, first + AT_ONCE);
    }
    if (first < chunk_count) add(even, first);
    tile.store(partials[threadIdx.x / 32]);
  }
};
